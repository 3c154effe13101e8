/* Reading chunks, checking them, and putting their rows in place. decoder.py is the twin. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

#include "kernel.h"

/* Chunks that follow each other are read this much at a time, which stays in a core's own cache. */
#define RUN_BYTES ((size_t)128 << 10)
/* An output of this size will have left the cache by the time that it is used. */
#define STREAM_BYTES ((size_t)16 << 20)
#define MOST_CHUNK_BYTES ((size_t)1 << 31)

#define FINE ((struct failure){0})
#define DAMAGE(reason) ((struct failure){.damage = (reason)})
#define MISUSE(reason) ((struct failure){.misuse = (reason)})
#define SYSTEM(number) ((struct failure){.error_number = (number)})

INLINE bool failed(struct failure f) { return f.damage || f.misuse || f.error_number; }

/* A negative number comes out huge, and so fails the check of its bound. */
INLINE size_t number_at(const uint8_t *numbers, size_t i) { return load64(numbers + 8 * i); }

/* ---- Files. */

struct chunk {
    size_t descriptor, offset, size, checksum;
};

/* Chunks `first` to `stop`, which lie end to end in one file. */
struct run {
    int descriptor;
    size_t offset, size, stop;
};

typedef struct failure visitor(void *state, const uint8_t *body, size_t size);

INLINE struct chunk chunk_at(struct located chunks, size_t i) {
    struct chunk chunk;
    memcpy(&chunk, chunks.table + i * LOCATED_BYTES, sizeof chunk);
    return chunk;
}

static struct run run_at(struct located chunks, size_t first, size_t most) {
    struct chunk head = chunk_at(chunks, first);
    struct run run = {(int)head.descriptor, head.offset, head.size, first + 1};
    for (; run.stop < chunks.count; run.stop++) {
        struct chunk next = chunk_at(chunks, run.stop);
        if (next.descriptor != head.descriptor || next.offset != run.offset + run.size) break;
        if (run.size + next.size > most) break;
        run.size += next.size;
    }
    return run;
}

/* Read a run if it is in memory. If not, ask the disk for it and for all the later ones at once. */
static bool read_or_request(struct located chunks, size_t first, struct run run, uint8_t *out) {
#ifdef RWF_NOWAIT
    struct iovec buffer = {out, run.size};
    if (preadv2(run.descriptor, &buffer, 1, (off_t)run.offset, RWF_NOWAIT) == (ssize_t)run.size)
        return true;
    for (; first < chunks.count; first = run.stop) {
        run = run_at(chunks, first, 4 * RUN_BYTES);
        posix_fadvise(run.descriptor, (off_t)run.offset, (off_t)run.size, POSIX_FADV_WILLNEED);
    }
#endif
    return false;
}

static struct failure read_run(struct run run, uint8_t *out) {
    for (size_t done = 0; done < run.size;) {
        off_t offset = (off_t)(run.offset + done);
        ssize_t got = pread(run.descriptor, out + done, run.size - done, offset);
        if (got > 0)
            done += (size_t)got;
        else if (got == 0)
            return DAMAGE("its shard is cut short");
        else if (errno != EINTR)
            return SYSTEM(errno);
    }
    return FINE;
}

/* Read and check each chunk in turn, and show it to `visit` while it is in the cache. */
static struct failure each_chunk(struct located chunks, visitor *visit, void *state) {
    size_t largest = 0, total = 0;
    for (size_t i = 0; i < chunks.count; i++) {
        struct chunk chunk = chunk_at(chunks, i);
        if (chunk.descriptor > INT32_MAX || chunk.offset > INT64_MAX / 2 || chunk.size < 4 ||
            chunk.size > MOST_CHUNK_BYTES)
            return MISUSE("a chunk's place in its file is impossible");
        largest = chunk.size > largest ? chunk.size : largest;
        total += chunk.size;
    }
    size_t room = largest > RUN_BYTES ? largest : total < RUN_BYTES ? total : RUN_BYTES;
    uint8_t *scratch = malloc(room);
    struct failure result = scratch || !room ? FINE : SYSTEM(ENOMEM);
    bool in_memory = true;
    for (size_t i = 0; i < chunks.count && !failed(result);) {
        struct run run = run_at(chunks, i, room);
        in_memory = in_memory && read_or_request(chunks, i, run, scratch);
        if (!in_memory) result = read_run(run, scratch);
        for (const uint8_t *body = scratch; i < run.stop && !failed(result); i++) {
            struct chunk chunk = chunk_at(chunks, i);
            size_t size = chunk.size - 4;
            /* A chunk that ends in another checksum than the listed one is in the wrong place. */
            if (load32(body + size) != chunk.checksum || crc32c(body, size) != chunk.checksum)
                result = DAMAGE("a chunk fails its checksum");
            else
                result = visit(state, body, size);
            body += chunk.size;
        }
    }
    free(scratch);
    return result;
}

struct collector {
    uint8_t *out;
    size_t room;
};

static struct failure collect(void *state, const uint8_t *body, size_t size) {
    struct collector *collector = state;
    if (size > collector->room) return MISUSE("the chunks do not fit their buffer");
    memcpy(collector->out, body, size);
    collector->out += size, collector->room -= size;
    return FINE;
}

struct failure read_chunks(struct located chunks, uint8_t *out, size_t size) {
    return each_chunk(chunks, collect, &(struct collector){out, size});
}

/* ---- Rows. */

struct placer {
    const struct layout *layout;
    const struct output *output;
    struct selection selection;
    size_t next;     /* The first entry of the selection that is not done. */
    uint8_t *planes; /* Room for a chunk, if it is bit-shuffled. */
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

/* Write `count` rows of a chunk, from row `first`, to `out`. */
INLINE damage write_rows(const struct placer *placer, const uint8_t *body, size_t size,
                         size_t first, size_t count, uint8_t *out) {
    const struct layout *layout = placer->layout;
    size_t width = layout->width, row_bytes = placer->output->row_bytes, rows = layout->chunk_rows;
    bool stream = placer->stream && (uintptr_t)out % 32 == 0;
    if (layout->encoding == PLAIN) {
        copy(out, body + first * row_bytes, count * row_bytes, stream);
        return NULL;
    }
    if (layout->encoding == BYTE_SHUFFLED || layout->encoding == BIT_SHUFFLED) {
        planes_to_items(out, body + first * width, rows * width, count * width, layout->item_bytes,
                        stream);
        return NULL;
    }
    size_t table = layout->encoding == PACKED_RECORDS ? 4 * rows : 0;
    for (size_t row = first; row < first + count; row++, out += row_bytes) {
        size_t start = row * dense_record_bytes(layout), stop = start + dense_record_bytes(layout);
        if (table) start = row ? load32(body + 4 * (row - 1)) : 0, stop = load32(body + 4 * row);
        if (start > stop || stop > size - table) return "a chunk's rows do not add up to its size";
        damage problem = expand_record(layout, body + table + start, stop - start, out, stream);
        if (problem) return problem;
    }
    return NULL;
}

/* Place the rows of the selection's next chunk. */
static struct failure place_chunk(void *state, const uint8_t *body, size_t size) {
    struct placer *placer = state;
    const struct layout *layout = placer->layout;
    const struct output *output = placer->output;
    struct selection wanted = placer->selection;
    size_t rows = layout->chunk_rows, places = output->bounds[output->count], i = placer->next;
    if (i == wanted.count) return MISUSE("there are more chunks than the rows need");
    damage problem = check_size(layout, body, size);
    if (problem) return DAMAGE(problem);
    if (layout->encoding == BIT_SHUFFLED) {
        bits_to_planes(placer->planes, body, rows * layout->width, layout->item_bytes);
        body = placer->planes;
    }
    size_t base = number_at(wanted.rows, i) / rows * rows;
    for (size_t row; i < wanted.count && (row = number_at(wanted.rows, i) - base) < rows; i++) {
        size_t count = wanted.counts ? number_at(wanted.counts, i) : 1;
        size_t place = wanted.places ? number_at(wanted.places, i) : wanted.first_place + i;
        /* Rows that follow each other both here and in the output are written together. */
        while (!wanted.places && !wanted.counts && i + 1 < wanted.count && row + count < rows &&
               number_at(wanted.rows, i + 1) == base + row + count)
            i++, count++;
        if (count > rows - row || place > places || count > places - place)
            return MISUSE("a row lies outside its chunk, or a place outside the output");
        for (size_t some; count; row += some, place += some, count -= some) {
            size_t array = array_of(output, place), room = output->bounds[array + 1] - place;
            size_t offset = (place - output->bounds[array]) * output->row_bytes;
            some = count < room ? count : room;
            problem = write_rows(placer, body, size, row, some, output->arrays[array] + offset);
            if (problem) return DAMAGE(problem);
        }
    }
    placer->next = i;
    return FINE;
}

static struct failure begin(struct placer *placer) {
    const struct output *output = placer->output;
    const struct layout *layout = placer->layout;
    if (output->row_bytes != layout->width * layout->item_bytes)
        return MISUSE("the output's rows have another size than the array's");
    /* Streaming pays only for whole lines of the cache. */
    placer->stream = use_avx2 && output->row_bytes % 64 == 0 && output->row_bytes >= 256 &&
                     output->bounds[output->count] * output->row_bytes >= STREAM_BYTES;
    if (layout->encoding != BIT_SHUFFLED) return FINE;
    placer->planes = malloc(layout->chunk_rows * output->row_bytes);
    return placer->planes ? FINE : SYSTEM(ENOMEM);
}

static struct failure end(struct placer *placer, struct failure result) {
#ifdef AVX2
    _mm_sfence(); /* Other threads see streamed bytes only after this. */
#endif
    free(placer->planes);
    if (failed(result) || placer->next == placer->selection.count) return result;
    return MISUSE("there are fewer chunks than the rows need");
}

struct failure read_rows(struct located chunks, const struct layout *layout,
                         struct selection selection, const struct output *output) {
    struct placer placer = {.layout = layout, .output = output, .selection = selection};
    struct failure result = begin(&placer);
    return end(&placer, failed(result) ? result : each_chunk(chunks, place_chunk, &placer));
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
