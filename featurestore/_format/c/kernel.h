/* The hot loops of reading and writing chunks. Only module.c knows about Python.
 *
 * Stored bytes are never trusted, even where their checksum is right. A function that parses them
 * returns NULL, or a constant string that says what is damaged. Nothing here writes a file.
 */
#ifndef FEATURESTORE_KERNEL_H
#define FEATURESTORE_KERNEL_H

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_SIZE_T__ != 8
#error "The kernel needs a 64-bit, little-endian machine."
#endif

#define INLINE static inline __attribute__((always_inline))

/* A vector loop does as much of a job as suits it, and a plain loop does the rest. So another
 * instruction set, such as NEON, needs only its own vector loops. */
#ifdef __x86_64__
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,sse4.2,popcnt")))
#endif
extern bool use_avx2, use_crc_instruction;

typedef const char *damage;

/* What stopped a call. At most one field is set. */
struct failure {
    damage damage;
    const char *misuse;
    int error_number;
};

#define FINE ((struct failure){0})
#define DAMAGE(reason) ((struct failure){.damage = (reason)})
#define MISUSE(reason) ((struct failure){.misuse = (reason)})
#define SYSTEM(number) ((struct failure){.error_number = (number)})

INLINE bool failed(struct failure f) { return f.damage || f.misuse || f.error_number; }

/* How a chunk holds its rows, once any compressor is undone. */
enum encoding { PLAIN, DENSE_RECORDS, PACKED_RECORDS };
/* How it holds a value. A NARROWED one is a float32 that is wanted as bfloat16. */
enum values { SAME, BFLOAT16, INT8, NARROWED };
enum compressor { NONE, ZSTD, BLOSC };

struct layout {
    enum encoding encoding;
    enum values values;
    size_t item_bytes; /* Of a value in memory. */
    size_t width;      /* The values in a row. */
    size_t chunk_rows;
    enum compressor compressor;
};

INLINE size_t stored_bytes(const struct layout *layout) {
    return (size_t[]){layout->item_bytes, 2, 1, 4}[layout->values];
}

INLINE size_t dense_record_bytes(const struct layout *layout) {
    return (layout->values == INT8 ? 4 : 0) + layout->width * stored_bytes(layout);
}

INLINE uint32_t load32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

INLINE uint64_t load64(const uint8_t *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

/* A negative number comes out huge, and so fails the check of its bound. */
INLINE size_t number_at(const uint8_t *numbers, size_t i) { return load64(numbers + 8 * i); }

INLINE void store32(uint8_t *at, uint32_t value) { memcpy(at, &value, sizeof value); }

#ifdef AVX2
/* With `stream`, the bytes go past the cache, which spares reading the memory that they replace. */
AVX2 INLINE void store256(uint8_t *at, __m256i bytes, bool stream) {
    if (stream)
        _mm256_stream_si256((__m256i *)at, bytes);
    else
        _mm256_storeu_si256((__m256i *)at, bytes);
}
#endif

/* crc32c.c */
void crc32c_init(void);
uint32_t crc32c(const uint8_t *data, size_t size);

/* shuffles.c: Blosc's shuffles. Here and below, `stream` needs `out` aligned to 32 bytes. */
void bits_to_planes(uint8_t *out, const uint8_t *bits, size_t items, size_t item_bytes);
void planes_to_items(uint8_t *out, const uint8_t *planes, size_t plane_bytes, size_t items,
                     size_t item_bytes, bool stream);

/* records.c: the packed and int8 encodings of docs/format.md. */
#define PACK_SLACK 32
void records_init(void);
size_t pack_scratch_bytes(const struct layout *);
/* `out` has room for a dense record and PACK_SLACK more. Returns the record's size. */
size_t pack_record(const struct layout *, const uint8_t *row, uint8_t *out, uint8_t *scratch);
damage expand_record(const struct layout *, const uint8_t *record, size_t size, uint8_t *out,
                     bool stream);
/* `data` and `columns` have room for as many values as `size` bytes could hold. */
damage record_nonzeros(const struct layout *, const uint8_t *record, size_t size, uint8_t *data,
                       uint8_t *columns, size_t *count);

/* compressors.c */

/* The libraries' own functions, which kernel.py finds. Nothing is linked against them. */
extern struct library {
    void *(*zstd_create)(void);
    size_t (*zstd_free)(void *);
    size_t (*zstd)(void *, void *out, size_t room, const void *bytes, size_t size);
    int (*lz4)(const void *bytes, void *out, int size, int room);
} library;

/* What is kept from chunk to chunk of one layout. It starts as zeros. */
struct decompressor {
    void *zstd;
    uint8_t *scratch;
    /* A stream that came out as `zero_count` zeros. */
    uint8_t zeros[512];
    size_t zeros_size, zero_count;
};

/* A chunk without its compressor. It may still be in the planes of a byte shuffle. */
struct plain {
    const uint8_t *bytes;
    size_t size;
    bool in_planes;
};

struct failure decompress(struct decompressor *, const struct layout *, const uint8_t *body,
                          size_t size, struct plain *);
void free_decompressor(struct decompressor *);

/* files.c */
#define MOST_STORED_BYTES ((size_t)1 << 31)

struct chunk {
    size_t descriptor, offset, size;
    /* Raw rows have no checksum, and name their place in the output instead. */
    union {
        size_t checksum, place;
    };
};

/* Chunks in files. With `shards`, the table grows as those are opened. */
struct located {
    size_t count;
    const uint8_t *table;
    size_t gap;    /* The most bytes between two chunks that are read in vain. */
    size_t direct; /* The bytes of direct reads to have in flight, or 0 to use the page cache. */
    struct shards *shards;
};

INLINE struct chunk chunk_at(const struct located *chunks, size_t i) {
    struct chunk chunk;
    memcpy(&chunk, chunks->table + i * sizeof chunk, sizeof chunk);
    return chunk;
}

typedef struct failure visitor(void *state, struct chunk, const uint8_t *bytes);

void files_init(void);
struct failure read_exactly(int descriptor, uint8_t *out, size_t size, size_t offset);
/* Read each chunk in turn, and show it to `visit` while it is in the CPU's cache. */
struct failure each_chunk(struct located *, visitor *visit, void *state);

/* chunks.c */

/* Arrays that hold the output's rows in turn. Array `i` has rows bounds[i] to bounds[i + 1]. */
struct output {
    size_t count, row_bytes;
    uint8_t **arrays;
    size_t *bounds;
};

/* decoder.Selection, as arrays of int64. Without `places`, rows go to `first_place` onwards. */
struct selection {
    size_t count, first_place;
    const uint8_t *rows, *places, *counts;
};

struct failure read_chunks(struct located *, uint8_t *out, size_t size);
struct failure read_raw_rows(struct located *, const struct output *);
struct failure read_rows(struct located *, const struct layout *, struct selection,
                         const struct output *);
/* Chunk `i` is bounds[i] to bounds[i + 1] of `memory`, which are int64. */
struct failure place_rows(const uint8_t *memory, size_t size, const uint8_t *bounds, size_t count,
                          const struct layout *, struct selection, const struct output *);

/* shards.c */
struct shards {
    /* kernel.Shards. A shard's path is its number between `prefix` and `suffix`. */
    const char *prefix, *suffix;
    const uint8_t *id, *authors;
    size_t author_count, length, shard_chunks, spare_files;
    /* The chunks that a read needs, and room for their places and for the end of a shard. */
    const size_t *chunks;
    size_t chunk_count, chunk_rows, chunk_bytes;
    struct chunk *table;
    uint8_t *ending;
};

/* Add the chunks of one more shard, if there is one and another file may be opened. */
struct failure locate_next_shard(struct located *);
struct failure read_shard_rows(struct shards *, size_t direct, const struct layout *,
                               struct selection, const struct output *);

#endif
