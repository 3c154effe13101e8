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

/* Decompress the block at `at`, but for its first `skipped` streams. */
static bool read_block(struct decompressor *state, const uint8_t *body, size_t size, size_t at,
                       size_t block, size_t streams, size_t skipped, uint8_t *out) {
    size_t room = block / streams, format = body[2] >> 5;
    for (size_t i = 0, stored; i < streams; i++, at += stored, out += room) {
        if (at > size - 4 || (stored = load32(body + at)) > size - at - 4) return false;
        const uint8_t *bytes = body + (at += 4);
        if (i < skipped) continue;
        if (stored == room) {
            memcpy(out, bytes, room);
        } else if (format == BLOSC_LZ4) {
            if (library.lz4(bytes, out, (int)stored, (int)room) != (int)room) return false;
        } else if (format != BLOSC_ZSTD || !unzstd(state, out, room, bytes, stored)) {
            return false;
        }
    }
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
    /* The rows of a single block stay in planes, from which each goes straight to its place. */
    bool stays = full == total && layout->encoding == PLAIN && item == stored_bytes(layout);
    size_t unused = stays ? item - layout->item_bytes : 0;
    uint8_t *whole = state->scratch, *shuffled = whole + total, *planes = shuffled + full;
    for (size_t done = 0, block; done < total; done += block) {
        block = total - done < full ? total - done : full;
        size_t items = block / item, at = load32(body + 16 + 4 * (done / full));
        bool by_byte = flags & BYTE_SHUFFLE && item > 1;
        /* Blosc shuffles bits only where the values come in eights. */
        bool by_bit = !by_byte && flags & BIT_SHUFFLE && items % 8 == 0;
        bool split = !(flags & ONE_STREAM) && item <= 16 && items >= 128 && block == full;
        uint8_t *out = by_bit ? shuffled : by_byte ? planes : whole + done;
        size_t skipped = split && (by_bit || by_byte) ? unused : 0;
        if (!read_block(state, body, size, at, block, split ? item : 1, skipped, out))
            return undecodable;
        if (by_bit)
            bits_to_planes(planes + unused * items, out + unused * items, items, item - unused);
        if ((by_bit || by_byte) && stays)
            plain->bytes = planes, plain->in_planes = true;
        else if (by_bit || by_byte)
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
