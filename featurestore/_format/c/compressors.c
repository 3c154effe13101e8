/* Undoing a chunk's compressor: zstd, or Blosc's container around zstd or LZ4.
 *
 * Blosc has a header of 16 bytes, the offset of each block, and the blocks. A block is shuffled,
 * then compressed whole or as one stream for each byte of an item. A stream starts with its size.
 */
#include <stdlib.h>

#include "kernel.h"

enum { BYTE_SHUFFLE = 1, UNCOMPRESSED = 2, BIT_SHUFFLE = 4, ONE_STREAM = 16 };
enum { BLOSC_LZ4 = 1, BLOSC_ZSTD = 4 };

struct library library;

static const char undecodable[] = "a chunk cannot be decoded";

static bool unzstd(struct decompressor *state, uint8_t *out, size_t room, const uint8_t *bytes,
                   size_t size) {
    if (!state->zstd) state->zstd = library.zstd_create();
    return state->zstd && library.zstd(state->zstd, out, room, bytes, size) == room;
}

static bool is_zero(const uint8_t *bytes, size_t size) {
    return !size || (!bytes[0] && !memcmp(bytes, bytes + 1, size - 1));
}

static bool read_stream(struct decompressor *state, size_t format, uint8_t *out, size_t room,
                        const uint8_t *bytes, size_t size) {
    if (size == room) return memcpy(out, bytes, room);
    /* Rounded floats and small integers have streams of zeros, which LZ4 is slow to expand. */
    if (size == state->zeros_size && room == state->zero_count &&
        !memcmp(bytes, state->zeros, size))
        return memset(out, 0, room);
    if (format == BLOSC_LZ4 ? library.lz4(bytes, out, (int)size, (int)room) != (int)room
                            : format != BLOSC_ZSTD || !unzstd(state, out, room, bytes, size))
        return false;
    if (size <= sizeof state->zeros && is_zero(out, room))
        memcpy(state->zeros, bytes, state->zeros_size = size), state->zero_count = room;
    return true;
}

static damage unblosc(struct decompressor *state, const struct layout *layout, const uint8_t *body,
                      size_t size, struct plain *plain) {
    if (size < 16 || size > INT32_MAX || load32(body + 12) != size) return undecodable;
    size_t flags = body[2], item = body[3], total = plain->size, full = load32(body + 8);
    if (load32(body + 4) != total) return undecodable;
    if (flags & UNCOMPRESSED)
        return plain->bytes = body + 16, size - 16 == total ? NULL : undecodable;
    if (!item || !full || full > total || full % item || total % item ||
        (total + full - 1) / full > (size - 16) / 4)
        return undecodable;
    uint8_t *whole = state->scratch, *shuffled = whole + total, *planes = shuffled + full;
    for (size_t done = 0, block; done < total; done += block) {
        block = total - done < full ? total - done : full;
        size_t items = block / item, at = load32(body + 16 + 4 * (done / full));
        bool by_byte = flags & BYTE_SHUFFLE && item > 1;
        /* Blosc shuffles bits only where the values come in eights. */
        bool by_bit = !by_byte && flags & BIT_SHUFFLE && items % 8 == 0;
        bool split = !(flags & ONE_STREAM) && item <= 16 && items >= 128 && block == full;
        uint8_t *out = by_bit ? shuffled : by_byte ? planes : whole + done;
        for (size_t room = split ? items : block, i = 0, stored; i < block; i += room) {
            if (at > size - 4 || (stored = load32(body + at)) > size - at - 4 ||
                !read_stream(state, flags >> 5, out + i, room, body + at + 4, stored))
                return undecodable;
            at += 4 + stored;
        }
        if (!by_bit && !by_byte) continue;
        /* A single block stays in planes, from which each row goes straight to its place. Values
         * that are wanted as bfloat16 are then its upper two, unless they need rounding. */
        size_t lower = layout->values == NARROWED ? 2 : 0;
        plain->in_planes = full == total && layout->encoding == PLAIN &&
                           item == stored_bytes(layout) && is_zero(out, lower * items);
        if (!plain->in_planes) lower = 0;
        if (by_bit)
            bits_to_planes(planes + lower * items, out + lower * items, items, item - lower);
        if (plain->in_planes)
            plain->bytes = planes;
        else
            planes_to_items(whole + done, planes, items, items, item, false);
    }
    return NULL;
}

struct failure decompress(struct decompressor *state, const struct layout *layout,
                          const uint8_t *body, size_t size, struct plain *plain) {
    *plain = (struct plain){body, size};
    if (layout->compressor == NONE) return FINE;
    size_t total = layout->chunk_rows * dense_record_bytes(layout);
    if (!library.zstd || total > INT32_MAX) return MISUSE("this chunk cannot be decompressed here");
    /* A large chunk has small blocks, so most of Blosc's room is never touched. */
    if (!state->scratch) state->scratch = malloc(layout->compressor == BLOSC ? 3 * total : total);
    if (!state->scratch) return SYSTEM(ENOMEM);
    *plain = (struct plain){state->scratch, total};
    if (layout->compressor == BLOSC) return DAMAGE(unblosc(state, layout, body, size, plain));
    return unzstd(state, state->scratch, total, body, size) ? FINE : DAMAGE(undecodable);
}

void free_decompressor(struct decompressor *state) {
    if (state->zstd) library.zstd_free(state->zstd);
    free(state->scratch);
}
