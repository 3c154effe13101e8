/* The checksum of a chunk. */
#include "kernel.h"

#ifdef AVX2
#define HARDWARE AVX2
#define add_word_in_hardware _mm_crc32_u64
#elif defined(__aarch64__)
#define HARDWARE
/* The instruction is optional in ARMv8.0. gcc and clang enable it for a function by different
 * words, but both pass this to the assembler. */
INLINE uint64_t add_word_in_hardware(uint64_t state, uint64_t word) {
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(state) : "r"(word));
    return state;
}
#endif

#define POLYNOMIAL 0x82F63B78u
/* The CPU's instruction takes three cycles but can start on each, so three blocks go at once. */
#define BLOCK 512

/* after_zeros[n][b]: the state that byte `b` leaves when `n` zeros follow it. */
static uint32_t after_zeros[8][256];
/* after_block[i][b]: what a block of zeros makes of a state whose byte `i` is `b`. */
static uint32_t after_block[4][256];

INLINE uint32_t add_byte(uint32_t state, uint8_t byte) {
    return after_zeros[0][(state ^ byte) & 0xFF] ^ (state >> 8);
}

INLINE uint32_t add_word(uint32_t state, uint64_t word) {
    uint32_t next = 0;
    word ^= state;
    for (int i = 0; i < 8; i++) next ^= after_zeros[7 - i][(word >> 8 * i) & 0xFF];
    return next;
}

void crc32c_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 8; bit++) state = (state >> 1) ^ (state & 1 ? POLYNOMIAL : 0);
        after_zeros[0][byte] = state;
    }
    for (int n = 1; n < 8; n++)
        for (int byte = 0; byte < 256; byte++)
            after_zeros[n][byte] = add_byte(after_zeros[n - 1][byte], 0);
    for (int i = 0; i < 4; i++)
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t state = byte << 8 * i;
            for (int word = 0; word < BLOCK / 8; word++) state = add_word(state, 0);
            after_block[i][byte] = state;
        }
}

#ifdef HARDWARE
INLINE uint32_t skip_block(uint64_t state) {
    uint32_t next = 0;
    for (int i = 0; i < 4; i++) next ^= after_block[i][(state >> 8 * i) & 0xFF];
    return next;
}

HARDWARE static uint32_t add_words_in_hardware(uint64_t state, const uint8_t *data, size_t size) {
    for (; size >= 3 * BLOCK; data += 3 * BLOCK, size -= 3 * BLOCK) {
        uint64_t first = 0, second = 0, third = 0;
        /* What a disk has brought is in no cache, and the CPU cannot foresee three streams. */
        for (size_t at = 6 * BLOCK; at < 9 * BLOCK && at < size; at += 64)
            __builtin_prefetch(data + at);
        for (size_t at = 0; at < BLOCK; at += 8) {
            first = add_word_in_hardware(first, load64(data + at));
            second = add_word_in_hardware(second, load64(data + BLOCK + at));
            third = add_word_in_hardware(third, load64(data + 2 * BLOCK + at));
        }
        state = skip_block(skip_block(skip_block(state) ^ first) ^ second) ^ third;
    }
    for (size_t at = 0; at + 8 <= size; at += 8)
        state = add_word_in_hardware(state, load64(data + at));
    return (uint32_t)state;
}
#endif

uint32_t crc32c(const uint8_t *data, size_t size) {
    uint32_t state = ~0u;
    size_t at = 0;
#ifdef HARDWARE
    if (use_crc_instruction) {
        state = add_words_in_hardware(state, data, size);
        at = size - size % 8;
    }
#endif
    for (; at + 8 <= size; at += 8) state = add_word(state, load64(data + at));
    for (; at < size; at++) state = add_byte(state, data[at]);
    return ~state;
}
