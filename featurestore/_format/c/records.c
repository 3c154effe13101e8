/* Rows as records: the packed and int8 encodings of docs/format.md. records.py is the twin. */
#include "kernel.h"

/* A value takes `stored` bytes in a record and `item` in memory. Loops are compiled once for each
 * kind, by inlining them where FOR_KIND has made it a constant. */
struct kind {
    enum values values;
    size_t stored, item;
};

#define FOR_KIND(layout, function, ...)                                                 \
    ((layout)->values == INT8       ? function((struct kind){INT8, 1, 4}, __VA_ARGS__)     \
     : (layout)->values == BFLOAT16 ? function((struct kind){BFLOAT16, 2, 4}, __VA_ARGS__) \
     : (layout)->item_bytes == 1    ? function((struct kind){SAME, 1, 1}, __VA_ARGS__)     \
     : (layout)->item_bytes == 2    ? function((struct kind){SAME, 2, 2}, __VA_ARGS__)     \
     : (layout)->item_bytes == 4    ? function((struct kind){SAME, 4, 4}, __VA_ARGS__)     \
     : (layout)->item_bytes == 8    ? function((struct kind){SAME, 8, 8}, __VA_ARGS__)     \
                                    : function((struct kind){SAME, 16, 16}, __VA_ARGS__))

/* A parsed record. It has a mask, or positions, or else every value. */
struct record {
    const uint8_t *mask, *positions, *values;
    size_t count, width;
    float scale;
};

/* How far a loop has come: in the row, and among the record's values. */
struct progress {
    size_t column, value;
};

INLINE size_t mask_bytes(size_t width) { return (width + 7) / 8; }
INLINE size_t position_bytes(size_t width) { return width <= 1 << 16 ? 2 : 4; }

size_t pack_scratch_bytes(const struct layout *layout) {
    return mask_bytes(layout->width) + (layout->values == SAME ? 0 : 2 * layout->width);
}

INLINE size_t position_at(const struct record *record, size_t i) {
    if (position_bytes(record->width) == 4) return load32(record->positions + 4 * i);
    return record->positions[2 * i] | (size_t)record->positions[2 * i + 1] << 8;
}

/* The mask's 64 bits from `column`, a multiple of eight. Those past its end are zero. */
INLINE uint64_t mask_word(const uint8_t *mask, size_t width, size_t column) {
    size_t left = mask_bytes(width) - column / 8;
    uint64_t word = 0;
    if (left >= 8) return load64(mask + column / 8);
    memcpy(&word, mask + column / 8, left);
    return word;
}

/* Run the statement that follows for each set bit of a mask, from column `first` on. */
#define EACH_SET_BIT(column, mask, first, width)                                          \
    for (size_t base = (first), column; base < (width); base += 64)                       \
        for (uint64_t word = mask_word(mask, width, base);                                \
             word && (column = base + (size_t)__builtin_ctzll(word), true); word &= word - 1)

INLINE bool is_zero(const uint8_t *value, size_t size) {
    uint64_t words[2] = {0, 0};
    memcpy(words, value, size);
    return !(words[0] | words[1]);
}

INLINE void widen(struct kind kind, uint8_t *out, const uint8_t *value, float scale) {
    if (kind.values == INT8) {
        float product = (int8_t)*value * scale;
        memcpy(out, &product, 4);
    } else if (kind.values == BFLOAT16) {
        store32(out, (uint32_t)value[0] << 16 | (uint32_t)value[1] << 24);
    } else {
        memcpy(out, value, kind.item);
    }
}

INLINE damage parse(struct kind kind, const struct layout *layout, const uint8_t *bytes,
                    size_t size, struct record *record) {
    static const char wrong_size[] = "a packed row has an impossible size";
    size_t width = layout->width, mask = mask_bytes(width), position = position_bytes(width);
    *record = (struct record){.width = width, .count = width};
    if (kind.values == INT8) {
        if (size < 4) return wrong_size;
        memcpy(&record->scale, bytes, 4);
        bytes += 4, size -= 4;
    }
    record->values = bytes;
    if (size >= width * kind.stored) return size == width * kind.stored ? NULL : wrong_size;

    if (size >= mask + (mask + position - 1) / position * kind.stored) {
        if ((size - mask) % kind.stored) return wrong_size;
        record->mask = bytes, record->values = bytes + mask;
        record->count = (size - mask) / kind.stored;
        size_t set = 0;
        for (size_t column = 0; column < width; column += 64)
            set += (size_t)__builtin_popcountll(mask_word(bytes, width, column));
        bool spare_bits = width % 8 && bytes[mask - 1] >> width % 8;
        if (set != record->count || spare_bits)
            return "a packed row's mask does not match its values";
        return NULL;
    }
    if (size % (position + kind.stored)) return wrong_size;
    record->count = size / (position + kind.stored);
    record->positions = bytes, record->values = bytes + record->count * position;
    for (size_t i = 0, least = 0; i < record->count; i++) {
        size_t column = position_at(record, i);
        if (column < least || column >= width)
            return "a packed row's positions are out of order, or past its end";
        least = column + 1;
    }
    return NULL;
}

/* ---- Vector loops. They hold eight values of up to four bytes, each in 32 bits. */

/* For each byte of a mask: which value goes to each column, or -1; and the reverse. */
static _Alignas(32) int32_t spread[256][8], squeeze[256][8];

void records_init(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int column = 0, value = 0; column < 8; column++) {
            spread[byte][column] = byte >> column & 1 ? value : -1;
            if (byte >> column & 1) squeeze[byte][value++] = column;
        }
}

#ifdef AVX2
AVX2 INLINE __m256i load8(const uint8_t *at, size_t size) {
    if (size == 1) return _mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)load64(at)));
    if (size == 2) return _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)at));
    return _mm256_loadu_si256((const __m256i *)at);
}

AVX2 INLINE void store8(uint8_t *at, __m256i values, size_t size, bool stream) {
    __m128i low = _mm256_castsi256_si128(values), high = _mm256_extracti128_si256(values, 1);
    __m128i halves = _mm_packus_epi32(low, high), bytes = _mm_packus_epi16(halves, halves);
    if (size == 4)
        store256(at, values, stream);
    else if (size == 2 && stream)
        _mm_stream_si128((__m128i *)at, halves);
    else
        memcpy(at, size == 2 ? &halves : &bytes, 8 * size);
}

AVX2 INLINE __m256i widen8(struct kind kind, const uint8_t *at, float scale) {
    if (kind.values == INT8) {
        __m256i codes = _mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)load64(at)));
        return _mm256_castps_si256(_mm256_mul_ps(_mm256_cvtepi32_ps(codes), _mm256_set1_ps(scale)));
    }
    __m256i values = load8(at, kind.stored);
    return kind.values == BFLOAT16 ? _mm256_slli_epi32(values, 16) : values;
}

AVX2 INLINE struct progress expand_avx2(struct kind kind, struct record record, uint8_t *out,
                                        bool stream) {
    size_t column = 0, value = 0;
    /* Eight values are loaded however few are needed, so the plain loop takes the last ones. */
    for (; kind.item <= 4 && column + 8 <= record.width && value + 8 <= record.count; column += 8) {
        __m256i values = widen8(kind, record.values + value * kind.stored, record.scale);
        unsigned byte = record.mask ? record.mask[column / 8] : 0xFF;
        __m256i sources = _mm256_load_si256((const __m256i *)spread[byte]);
        values = _mm256_permutevar8x32_epi32(values, sources);
        values = _mm256_andnot_si256(_mm256_srai_epi32(sources, 31), values);
        store8(out + column * kind.item, values, kind.item, stream);
        value += (size_t)__builtin_popcount(byte);
    }
    return (struct progress){column, value};
}

AVX2 static inline struct progress find_nonzero_avx2(size_t size, const uint8_t *row, size_t width,
                                                     uint8_t *mask) {
    struct progress done = {0, 0};
    for (; size <= 4 && done.column + 8 <= width; done.column += 8) {
        __m256i values = load8(row + done.column * size, size);
        __m256i zeros = _mm256_cmpeq_epi32(values, _mm256_setzero_si256());
        uint8_t byte = (uint8_t)~_mm256_movemask_ps(_mm256_castsi256_ps(zeros));
        mask[done.column / 8] = byte;
        done.value += (size_t)__builtin_popcount(byte);
    }
    return done;
}

/* Stores eight values however few are kept, which is what PACK_SLACK is for. */
AVX2 static inline struct progress squeeze_avx2(size_t size, const uint8_t *row, size_t width,
                                                const uint8_t *mask, uint8_t *out) {
    struct progress done = {0, 0};
    for (; size <= 4 && done.column + 8 <= width; done.column += 8) {
        unsigned byte = mask[done.column / 8];
        __m256i sources = _mm256_load_si256((const __m256i *)squeeze[byte]);
        __m256i values = load8(row + done.column * size, size);
        store8(out + done.value * size, _mm256_permutevar8x32_epi32(values, sources), size, false);
        done.value += (size_t)__builtin_popcount(byte);
    }
    return done;
}
#endif

/* ---- Records to rows. */

/* Finish the row that a vector loop has `done` part of. */
INLINE void expand_rest(struct kind kind, struct record record, uint8_t *out,
                        struct progress done) {
    const uint8_t *value = record.values + done.value * kind.stored;
    if (record.mask || record.positions)
        memset(out + done.column * kind.item, 0, (record.width - done.column) * kind.item);
    if (record.mask) {
        EACH_SET_BIT(column, record.mask, done.column, record.width) {
            widen(kind, out + column * kind.item, value, record.scale);
            value += kind.stored;
        }
    } else if (record.positions) {
        for (size_t i = 0; i < record.count; i++, value += kind.stored)
            widen(kind, out + position_at(&record, i) * kind.item, value, record.scale);
    } else {
        for (size_t column = done.column; column < record.width; column++, value += kind.stored)
            widen(kind, out + column * kind.item, value, record.scale);
    }
}

INLINE damage expand_plain(struct kind kind, const struct layout *layout, const uint8_t *bytes,
                           size_t size, uint8_t *out) {
    struct record record;
    damage problem = parse(kind, layout, bytes, size, &record);
    if (!problem) expand_rest(kind, record, out, (struct progress){0, 0});
    return problem;
}

#ifdef AVX2
AVX2 INLINE damage expand_vector(struct kind kind, const struct layout *layout,
                                 const uint8_t *bytes, size_t size, uint8_t *out, bool stream) {
    struct record record;
    struct progress done = {0, 0};
    damage problem = parse(kind, layout, bytes, size, &record);
    if (problem) return problem;
    if (!record.positions) done = expand_avx2(kind, record, out, stream);
    expand_rest(kind, record, out, done);
    return NULL;
}

AVX2 static damage expand_record_avx2(const struct layout *layout, const uint8_t *bytes,
                                      size_t size, uint8_t *out, bool stream) {
    return FOR_KIND(layout, expand_vector, layout, bytes, size, out, stream);
}
#endif

damage expand_record(const struct layout *layout, const uint8_t *bytes, size_t size, uint8_t *out,
                     bool stream) {
#ifdef AVX2
    if (use_avx2) return expand_record_avx2(layout, bytes, size, out, stream);
#endif
    return FOR_KIND(layout, expand_plain, layout, bytes, size, out);
}

INLINE damage nonzeros(struct kind kind, const struct layout *layout, const uint8_t *bytes,
                       size_t size, uint8_t *data, uint8_t *columns, size_t *count) {
    struct record record;
    damage problem = parse(kind, layout, bytes, size, &record);
    if (problem) return problem;
    size_t kept = 0;
    if (record.mask) {
        EACH_SET_BIT(column, record.mask, 0, record.width)
            store32(columns + 4 * kept++, (uint32_t)column);
    } else if (record.positions) {
        for (; kept < record.count; kept++)
            store32(columns + 4 * kept, (uint32_t)position_at(&record, kept));
    }
    if (record.mask || record.positions) {
        for (size_t i = 0; i < kept; i++)
            widen(kind, data + i * kind.item, record.values + i * kind.stored, record.scale);
    } else {
        for (size_t column = 0; column < record.width; column++) {
            uint8_t *value = data + kept * kind.item;
            widen(kind, value, record.values + column * kind.stored, record.scale);
            store32(columns + 4 * kept, (uint32_t)column);
            kept += !is_zero(value, kind.item);
        }
    }
    *count = kept;
    return NULL;
}

damage record_nonzeros(const struct layout *layout, const uint8_t *bytes, size_t size,
                       uint8_t *data, uint8_t *columns, size_t *count) {
    return FOR_KIND(layout, nonzeros, layout, bytes, size, data, columns, count);
}

/* ---- Rows to records. */

/* Write a row's int8 codes, and return the bits of their scale. */
INLINE uint32_t quantize(const uint8_t *restrict row, size_t width, uint8_t *restrict codes) {
    uint32_t bits = 0;
    for (size_t i = 0; i < width; i++) {
        uint32_t magnitude = load32(row + 4 * i) & 0x7FFFFFFF;
        bits = magnitude > bits ? magnitude : bits;
    }
    float scale, value;
    memcpy(&scale, &bits, 4);
    scale /= 127;
    memcpy(&bits, &scale, 4);
    bits = bits < 0x00800000 ? 0x00800000 : bits & ~0x7Fu;
    memcpy(&scale, &bits, 4);
    for (size_t i = 0; i < width; i++) {
        memcpy(&value, row + 4 * i, 4);
        /* Adding 1.5 * 2^23 rounds to even, and leaves the code in the lowest byte. */
        value = value / scale + 12582912.0f;
        codes[i] = (uint8_t)load32((const uint8_t *)&value);
    }
    return bits;
}

/* The vector loops of packing, which are NULL where there are none. */
typedef struct progress find_loop(size_t, const uint8_t *, size_t, uint8_t *);
typedef struct progress squeeze_loop(size_t, const uint8_t *, size_t, const uint8_t *, uint8_t *);

INLINE size_t pack(struct kind kind, const struct layout *layout, const uint8_t *row,
                   uint8_t *start, uint8_t *scratch, find_loop *find_some,
                   squeeze_loop *squeeze_some) {
    size_t width = layout->width, size = kind.stored, position = position_bytes(width);
    uint8_t *out = start, *mask = scratch, *narrow = scratch + mask_bytes(width);
    if (kind.values == INT8) {
        store32(out, quantize(row, width, narrow));
        out += 4;
    } else if (kind.values == BFLOAT16) {
        for (size_t i = 0; i < width; i++) {
            uint16_t half = (uint16_t)(load32(row + 4 * i) >> 16);
            memcpy(narrow + 2 * i, &half, 2);
        }
    }
    if (kind.values != SAME) row = narrow;

    struct progress done = {0, 0};
    size_t count = width;
    if (layout->encoding == PACKED_RECORDS) {
        if (find_some) done = find_some(size, row, width, mask);
        memset(mask + done.column / 8, 0, mask_bytes(width) - done.column / 8);
        for (count = done.value; done.column < width; done.column++) {
            unsigned kept = !is_zero(row + done.column * size, size);
            mask[done.column / 8] |= (uint8_t)(kept << done.column % 8);
            count += kept;
        }
    }
    bool listed = count * position < mask_bytes(width);
    size_t head = listed ? count * position : mask_bytes(width);
    if (head >= (width - count) * size) {
        memcpy(out, row, width * size);
        return (size_t)(out - start) + width * size;
    }
    done = (struct progress){0, 0};
    if (!listed) memcpy(out, mask, head);
    if (!listed && squeeze_some) done = squeeze_some(size, row, width, mask, out + head);
    EACH_SET_BIT(column, mask, done.column, width) {
        if (listed) memcpy(out + done.value * position, &column, position);
        memcpy(out + head + done.value++ * size, row + column * size, size);
    }
    return (size_t)(out - start) + head + count * size;
}

#ifdef AVX2
AVX2 static size_t pack_record_avx2(const struct layout *layout, const uint8_t *row, uint8_t *out,
                                    uint8_t *scratch) {
    return FOR_KIND(layout, pack, layout, row, out, scratch, find_nonzero_avx2, squeeze_avx2);
}
#endif

size_t pack_record(const struct layout *layout, const uint8_t *row, uint8_t *out,
                   uint8_t *scratch) {
#ifdef AVX2
    if (use_avx2) return pack_record_avx2(layout, row, out, scratch);
#endif
    return FOR_KIND(layout, pack, layout, row, out, scratch, NULL, NULL);
}
