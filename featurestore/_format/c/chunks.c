/* Checking chunks, and putting their rows in place. decoder.py is the twin. */
#include <stdlib.h>

#include "kernel.h"

/* An output of this size will have left the cache by the time that it is used. */
#define STREAM_BYTES ((size_t)16 << 20)

#define CORRUPT DAMAGE("a chunk fails its checksum")

/* A chunk that ends in another checksum than the listed one is in the wrong place. */
static bool is_intact(struct chunk chunk, const uint8_t *bytes) {
    return chunk.size >= 4 && load32(bytes + chunk.size - 4) == chunk.checksum &&
           crc32c(bytes, chunk.size - 4) == chunk.checksum;
}

struct collector {
    uint8_t *out;
    size_t room;
};

static struct failure collect(void *state, struct chunk chunk, const uint8_t *body) {
    if (!is_intact(chunk, body)) return CORRUPT;
    struct collector *collector = state;
    size_t size = chunk.size - 4;
    if (size > collector->room) return MISUSE("the chunks do not fit their buffer");
    memcpy(collector->out, body, size);
    collector->out += size, collector->room -= size;
    return FINE;
}

struct failure read_chunks(struct located *chunks, uint8_t *out, size_t size) {
    return each_chunk(chunks, collect, &(struct collector){out, size});
}

/* ---- Rows. */

struct placer {
    const struct layout *layout;
    const struct output *output;
    struct selection selection;
    size_t next; /* The first entry of the selection that is not done. */
    struct decompressor decompressor;
    bool stream;
};

#ifdef AVX2
AVX2 static size_t stream_avx2(uint8_t *out, const uint8_t *bytes, size_t size) {
    size_t at = 0;
    for (; at + 32 <= size; at += 32)
        store256(out + at, _mm256_loadu_si256((const __m256i *)(bytes + at)), true);
    return at;
}
#endif

INLINE void copy(uint8_t *out, const uint8_t *bytes, size_t size, bool stream) {
    size_t done = 0;
#ifdef AVX2
    if (stream) done = stream_avx2(out, bytes, size);
#endif
    if (done < size) memcpy(out + done, bytes + done, size - done);
}

/* Return the array that holds a place, which must be in range. */
INLINE size_t array_of(const struct output *output, size_t place) {
    size_t low = 0;
    for (size_t count = output->count; count > 1; count -= count / 2)
        low += output->bounds[low + count / 2] <= place ? count / 2 : 0;
    return low;
}

static damage check_size(const struct layout *layout, const uint8_t *body, size_t size) {
    size_t rows = layout->chunk_rows;
    if (layout->encoding == PACKED_RECORDS) {
        if (size < 4 * rows) return "a packed chunk is shorter than its table of rows";
        if (load32(body + 4 * (rows - 1)) == size - 4 * rows) return NULL;
    } else if (size == rows * dense_record_bytes(layout)) {
        return NULL;
    }
    return "a chunk's rows do not add up to its size";
}

/* Round float32 to bfloat16, with ties to even. A NaN stays one, whichever half makes it so. */
static void narrow(uint8_t *restrict out, const uint8_t *restrict values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = load32(values + 4 * i), rounded = bits + 0x7FFF + (bits >> 16 & 1);
        uint32_t nan = bits | (bits & 0xFFFF ? 0x400000 : 0);
        uint16_t half = (uint16_t)(((bits & 0x7FFFFFFF) > 0x7F800000 ? nan : rounded) >> 16);
        memcpy(out + 2 * i, &half, 2);
    }
}

/* Write `count` rows of a chunk, from row `first`, to `out`. */
INLINE damage write_rows(const struct placer *placer, struct plain chunk, size_t first,
                         size_t count, uint8_t *out) {
    const struct layout *layout = placer->layout;
    const uint8_t *body = chunk.bytes;
    size_t width = layout->width, row_bytes = placer->output->row_bytes, rows = layout->chunk_rows;
    bool stream = placer->stream && (uintptr_t)out % 32 == 0;
    if (layout->encoding == PLAIN) {
        size_t item = layout->item_bytes, unused = stored_bytes(layout) - item;
        if (chunk.in_planes)
            planes_to_items(out, body + (unused * rows + first) * width, rows * width,
                            count * width, item, stream);
        else if (unused)
            narrow(out, body + 4 * first * width, count * width);
        else
            copy(out, body + first * row_bytes, count * row_bytes, stream);
        return NULL;
    }
    size_t table = layout->encoding == PACKED_RECORDS ? 4 * rows : 0;
    for (size_t row = first; row < first + count; row++, out += row_bytes) {
        size_t start = row * dense_record_bytes(layout), stop = start + dense_record_bytes(layout);
        if (table) start = row ? load32(body + 4 * (row - 1)) : 0, stop = load32(body + 4 * row);
        if (start > stop || stop > chunk.size - table)
            return "a chunk's rows do not add up to its size";
        const uint8_t *record = body + table + start;
        damage problem = NULL;
        if (layout->values == SAME && stop - start == row_bytes)
            copy(out, record, row_bytes, stream);
        else if ((problem = expand_record(layout, record, stop - start, out, stream)))
            return problem;
    }
    return NULL;
}

/* Write `count` rows of a chunk to the output from `place` on, which may span several arrays. */
INLINE struct failure place_run(const struct placer *placer, struct plain chunk, size_t row,
                                size_t count, size_t place) {
    const struct output *output = placer->output;
    size_t places = output->bounds[output->count];
    if (place > places || count > places - place) return MISUSE("a place lies outside the output");
    for (size_t some; count; row += some, place += some, count -= some) {
        size_t array = array_of(output, place), room = output->bounds[array + 1] - place;
        size_t offset = (place - output->bounds[array]) * output->row_bytes;
        some = count < room ? count : room;
        damage problem = write_rows(placer, chunk, row, some, output->arrays[array] + offset);
        if (problem) return DAMAGE(problem);
    }
    return FINE;
}

/* Place the rows of the selection's next chunk. */
static struct failure place_chunk(struct placer *placer, const uint8_t *body, size_t size) {
    const struct layout *layout = placer->layout;
    struct selection wanted = placer->selection;
    size_t rows = layout->chunk_rows, i = placer->next;
    if (i == wanted.count) return MISUSE("there are more chunks than the rows need");
    struct plain chunk;
    struct failure result = decompress(&placer->decompressor, layout, body, size, &chunk);
    if (failed(result) || (result.damage = check_size(layout, chunk.bytes, chunk.size)))
        return result;
    size_t base = number_at(wanted.rows, i) / rows * rows;
    for (size_t row; i < wanted.count && (row = number_at(wanted.rows, i) - base) < rows; i++) {
        size_t count = wanted.counts ? number_at(wanted.counts, i) : 1;
        size_t place = wanted.places ? number_at(wanted.places, i) : wanted.first_place + i;
        /* Rows that follow each other both here and in the output are written together. */
        while (!wanted.places && !wanted.counts && i + 1 < wanted.count && row + count < rows &&
               number_at(wanted.rows, i + 1) == base + row + count)
            i++, count++;
        if (count > rows - row) return MISUSE("a row lies outside its chunk");
        if (failed(result = place_run(placer, chunk, row, count, place))) return result;
    }
    placer->next = i;
    return FINE;
}

static struct failure check_and_place(void *placer, struct chunk chunk, const uint8_t *bytes) {
    return is_intact(chunk, bytes) ? place_chunk(placer, bytes, chunk.size - 4) : CORRUPT;
}

static struct failure place_raw(void *state, struct chunk chunk, const uint8_t *bytes) {
    const struct placer *placer = state;
    size_t count = chunk.size / placer->output->row_bytes;
    return place_run(placer, (struct plain){bytes, chunk.size}, 0, count, chunk.place);
}

static struct failure begin(struct placer *placer) {
    const struct output *output = placer->output;
    const struct layout *layout = placer->layout;
    if (output->row_bytes != layout->width * layout->item_bytes)
        return MISUSE("the output's rows have another size than the array's");
    /* Streaming pays only for whole lines of the cache. */
    placer->stream = use_avx2 && output->row_bytes % 64 == 0 && output->row_bytes >= 256 &&
                     output->bounds[output->count] * output->row_bytes >= STREAM_BYTES;
    return FINE;
}

static struct failure end(struct placer *placer, struct failure result) {
#ifdef AVX2
    _mm_sfence(); /* Other threads see streamed bytes only after this. */
#endif
    free_decompressor(&placer->decompressor);
    if (failed(result) || placer->next == placer->selection.count) return result;
    return MISUSE("there are fewer chunks than the rows need");
}

struct failure read_raw_rows(struct located *chunks, const struct output *output) {
    struct layout layout = {PLAIN, SAME, 1, output->row_bytes};
    struct placer placer = {.layout = &layout, .output = output};
    begin(&placer);
    return end(&placer, each_chunk(chunks, place_raw, &placer));
}

struct failure read_rows(struct located *chunks, const struct layout *layout,
                         struct selection selection, const struct output *output) {
    struct placer placer = {.layout = layout, .output = output, .selection = selection};
    struct failure result = begin(&placer);
    return end(&placer, failed(result) ? result : each_chunk(chunks, check_and_place, &placer));
}

struct failure place_rows(const uint8_t *memory, size_t size, const uint8_t *bounds, size_t count,
                          const struct layout *layout, struct selection selection,
                          const struct output *output) {
    struct placer placer = {.layout = layout, .output = output, .selection = selection};
    struct failure result = begin(&placer);
    for (size_t i = 0; i < count && !failed(result); i++) {
        size_t start = number_at(bounds, i), stop = number_at(bounds, i + 1);
        if (start > stop || stop > size)
            result = MISUSE("a chunk lies outside its buffer");
        else
            result = place_chunk(&placer, memory + start, stop - start);
    }
    return end(&placer, result);
}
