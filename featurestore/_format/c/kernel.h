/* The hot loops of reading and writing chunks. Only module.c knows about Python.
 *
 * Stored bytes are never trusted, even where their checksum is right. A function that parses them
 * returns NULL, or a constant string that says what is damaged. Nothing here writes a file.
 */
#ifndef FEATURESTORE_KERNEL_H
#define FEATURESTORE_KERNEL_H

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
extern bool use_avx2;

typedef const char *damage;

/* How a chunk holds its rows, once any compressor is undone. */
enum encoding { PLAIN, BYTE_SHUFFLED, BIT_SHUFFLED, DENSE_RECORDS, PACKED_RECORDS };
/* How a record holds a value. */
enum values { SAME, BFLOAT16, INT8 };

struct layout {
    enum encoding encoding;
    enum values values;
    size_t item_bytes; /* Of a value in memory. */
    size_t width;      /* The values in a row. */
    size_t chunk_rows;
};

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
size_t dense_record_bytes(const struct layout *);
size_t pack_scratch_bytes(const struct layout *);
/* `out` has room for a dense record and PACK_SLACK more. Returns the record's size. */
size_t pack_record(const struct layout *, const uint8_t *row, uint8_t *out, uint8_t *scratch);
damage expand_record(const struct layout *, const uint8_t *record, size_t size, uint8_t *out,
                     bool stream);
/* `data` and `columns` have room for as many values as `size` bytes could hold. */
damage record_nonzeros(const struct layout *, const uint8_t *record, size_t size, uint8_t *data,
                       uint8_t *columns, size_t *count);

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

/* Chunks in files: for each, a descriptor, an offset, a size and a checksum, as int64. */
struct located {
    size_t count;
    const uint8_t *table;
};
#define LOCATED_BYTES 32

/* What stopped a call. At most one field is set. */
struct failure {
    damage damage;
    const char *misuse;
    int error_number;
};

struct failure read_chunks(struct located, uint8_t *out, size_t size);
struct failure read_rows(struct located, const struct layout *, struct selection,
                         const struct output *);
/* Chunk `i` is bounds[i] to bounds[i + 1] of `memory`, which are int64. */
struct failure place_rows(const uint8_t *memory, size_t size, const uint8_t *bounds, size_t count,
                          const struct layout *, struct selection, const struct output *);

#endif
