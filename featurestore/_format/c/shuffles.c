/* Undoing Blosc's shuffles, which takes Blosc itself longer than LZ4 does.
 *
 * A byte shuffle stores a plane for each byte of an item: all first bytes, then all second ones.
 * A bit shuffle cuts each such plane into eight, with one bit from each item.
 */
#include "kernel.h"

#ifdef AVX2
AVX2 INLINE __m256i load256(const uint8_t *at) { return _mm256_loadu_si256((const __m256i *)at); }

/* One of the three steps that transpose the 8 x 8 bits at each byte of eight vectors. */
AVX2 INLINE void swap_bits(__m256i v[8], int distance, char low_bits) {
    for (int i = 0; i < 8; i++) {
        if (i & distance) continue;
        __m256i differ = _mm256_xor_si256(_mm256_srli_epi64(v[i], distance), v[i + distance]);
        differ = _mm256_and_si256(differ, _mm256_set1_epi8(low_bits));
        v[i + distance] = _mm256_xor_si256(v[i + distance], differ);
        v[i] = _mm256_xor_si256(v[i], _mm256_slli_epi64(differ, distance));
    }
}

/* Interleave the bytes of 2, 4 or 8 vectors, and store them in order. */
AVX2 INLINE void store_interleaved(uint8_t *out, __m256i v[8], int count, bool stream) {
    __m256i next[8];
    for (int round = 1; round < count; round *= 2) {
        for (int i = 0; i < count / 2; i++) {
            next[2 * i] = _mm256_unpacklo_epi8(v[i], v[i + count / 2]);
            next[2 * i + 1] = _mm256_unpackhi_epi8(v[i], v[i + count / 2]);
        }
        for (int i = 0; i < count; i++) v[i] = next[i];
    }
    /* Each half of a vector has been interleaved by itself. */
    for (int i = 0; i < count; i += 2)
        store256(out + 16 * i, _mm256_permute2x128_si256(v[i], v[i + 1], 0x20), stream);
    for (int i = 0; i < count; i += 2)
        store256(out + 16 * (count + i), _mm256_permute2x128_si256(v[i], v[i + 1], 0x31), stream);
}

AVX2 static size_t bits_to_plane_avx2(uint8_t *out, const uint8_t *bits, size_t size) {
    size_t at = 0;
    for (; at + 32 <= size; at += 32) {
        __m256i v[8];
        for (int bit = 0; bit < 8; bit++) v[bit] = load256(bits + bit * size + at);
        swap_bits(v, 1, 0x55);
        swap_bits(v, 2, 0x33);
        swap_bits(v, 4, 0x0F);
        store_interleaved(out + 8 * at, v, 8, false);
    }
    return at;
}

AVX2 INLINE size_t interleave(uint8_t *out, const uint8_t *planes, size_t plane_bytes,
                              size_t items, int item_bytes, bool stream) {
    size_t at = 0;
    for (; at + 32 <= items; at += 32) {
        __m256i v[8];
        for (int i = 0; i < item_bytes; i++) v[i] = load256(planes + i * plane_bytes + at);
        store_interleaved(out + at * item_bytes, v, item_bytes, stream);
    }
    return at;
}

AVX2 static size_t planes_to_items_avx2(uint8_t *out, const uint8_t *planes, size_t plane_bytes,
                                        size_t items, size_t item_bytes, bool stream) {
    if (item_bytes == 2) return interleave(out, planes, plane_bytes, items, 2, stream);
    if (item_bytes == 4) return interleave(out, planes, plane_bytes, items, 4, stream);
    if (item_bytes == 8) return interleave(out, planes, plane_bytes, items, 8, stream);
    return 0;
}
#endif

/* One of the three steps that transpose the 8 x 8 bits of a word. */
INLINE uint64_t swap_in_word(uint64_t word, int distance, uint64_t low_bits) {
    uint64_t differ = (word ^ word >> distance) & low_bits;
    return word ^ differ ^ differ << distance;
}

/* `items` is a multiple of eight. */
void bits_to_planes(uint8_t *out, const uint8_t *bits, size_t items, size_t item_bytes) {
    size_t size = items / 8;
    for (size_t plane = 0; plane < item_bytes; plane++, out += items, bits += items) {
        size_t item = 0;
#ifdef AVX2
        if (use_avx2) item = 8 * bits_to_plane_avx2(out, bits, size);
#endif
        for (; item < items; item += 8) {
            uint64_t word = 0;
            for (unsigned bit = 0; bit < 8; bit++)
                word |= (uint64_t)bits[bit * size + item / 8] << 8 * bit;
            word = swap_in_word(word, 7, 0x00AA00AA00AA00AA);
            word = swap_in_word(word, 14, 0x0000CCCC0000CCCC);
            word = swap_in_word(word, 28, 0x00000000F0F0F0F0);
            memcpy(out + item, &word, 8);
        }
    }
}

/* With a constant `item_bytes`, a compiler makes vector code of this. */
INLINE void interleave_rest(uint8_t *restrict out, const uint8_t *restrict planes,
                            size_t plane_bytes, size_t item, size_t items, size_t item_bytes) {
    for (; item < items; item++)
        for (size_t i = 0; i < item_bytes; i++)
            out[item * item_bytes + i] = planes[i * plane_bytes + item];
}

void planes_to_items(uint8_t *out, const uint8_t *planes, size_t plane_bytes, size_t items,
                     size_t item_bytes, bool stream) {
    size_t item = 0;
#ifdef AVX2
    if (use_avx2) item = planes_to_items_avx2(out, planes, plane_bytes, items, item_bytes, stream);
#endif
    if (item_bytes == 1)
        memcpy(out, planes, items);
    else if (item_bytes == 2)
        interleave_rest(out, planes, plane_bytes, item, items, 2);
    else if (item_bytes == 4)
        interleave_rest(out, planes, plane_bytes, item, items, 4);
    else
        interleave_rest(out, planes, plane_bytes, item, items, item_bytes);
}
