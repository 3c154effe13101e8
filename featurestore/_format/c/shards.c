/* Finding chunks in the files of shards, as docs/format.md lays them out.
 *
 * A shuffle of a large store takes a chunk or two from each of thousands of shards, and then
 * only their entries are read. shard.py is the twin, where `locate_few` says why that is safe.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kernel.h"

#define STAMP_BYTES 36
#define MOST_AUTHORS ((size_t)1 << 22)

/* The caller asks shard.py what exactly is wrong. */
#define UNSOUND DAMAGE("its shard is not as the metadata says")

static bool ends_in_checksum(const uint8_t *bytes, size_t size) {
    return crc32c(bytes, size - 4) == load32(bytes + size - 4);
}

static bool can_read(int file, uint8_t *out, size_t size, size_t offset) {
    return !failed(read_exactly(file, out, size, offset));
}

static uint64_t author_of(const struct shards *shards, size_t number) {
    size_t low = 0;
    for (size_t count = shards->author_count; count > 1; count -= count / 2)
        low += number_at(shards->authors, 2 * (low + count / 2)) <= number ? count / 2 : 0;
    return number_at(shards->authors, 2 * low + 1);
}

/* Return where the authors start that end at `end`, or 0 unless this one wrote that many rows. */
static size_t check_authors(int file, size_t end, uint64_t author, size_t rows) {
    uint8_t ending[8];
    if (!can_read(file, ending, 8, end - 8)) return 0;
    size_t count = load32(ending), size = 16 * count + 8, written = 0;
    uint8_t *table = count <= MOST_AUTHORS && size <= end ? malloc(size) : NULL;
    if (table && can_read(file, table, size, end - size) && ends_in_checksum(table, size))
        for (size_t i = 0; i < count; i++)
            if (number_at(table, 2 * i) == author) written = number_at(table, 2 * i + 1);
    free(table);
    return written >= rows ? end - size : 0;
}

/* The checksums of the chunks, the stamp and the index, each followed by its own checksum. */
INLINE size_t ending_bytes(size_t slots) { return 4 * slots + 4 + STAMP_BYTES + 16 * slots + 4; }

static struct failure locate_in(int file, size_t number, struct located *chunks) {
    const struct shards *shards = chunks->shards;
    size_t slots = shards->shard_chunks, first = number * slots, stop = chunks->count;
    size_t rows = shards->length - first * shards->chunk_rows, size = ending_bytes(slots);
    if (rows / slots >= shards->chunk_rows) rows = slots * shards->chunk_rows;
    while (stop < shards->chunk_count && shards->chunks[stop] - first < slots) stop++;
    struct stat status;
    if (fstat(file, &status) || (size_t)status.st_size < 8 + size) return UNSOUND;
    size_t start = (size_t)status.st_size - size, stamp_at = 4 * slots + 4;
    uint8_t *ending = shards->ending, *stamp = ending + stamp_at, *index = stamp + STAMP_BYTES;
    /* One read is quicker than many, and is worth eight times the entries, or an eighth more. */
    bool whole = size <= 1024 + (stop - chunks->count) * (8 * 20 + shards->chunk_bytes / 8);
    /* A read of all of a shard notices any damage to it. */
    whole |= (stop - chunks->count) * shards->chunk_rows >= rows;
    if (whole ? !can_read(file, ending, size, start) || !ends_in_checksum(ending, stamp_at) ||
                    !ends_in_checksum(index, 16 * slots + 4)
              : !can_read(file, stamp, STAMP_BYTES, start + stamp_at))
        return UNSOUND;
    if (!ends_in_checksum(stamp, STAMP_BYTES) || memcmp(stamp, shards->id, 16) ||
        load64(stamp + 16) != number || load64(stamp + 24) < rows)
        return UNSOUND;
    size_t data_end = check_authors(file, start, author_of(shards, number), rows);
    for (size_t i = chunks->count; i < stop; i++) {
        size_t slot = shards->chunks[i] - first;
        uint8_t *entry = index + 16 * slot, *checksum = ending + 4 * slot;
        if (!whole && !(can_read(file, entry, 16, start + (size_t)(entry - ending)) &&
                        can_read(file, checksum, 4, start + 4 * slot)))
            return UNSOUND;
        struct chunk chunk = {(size_t)file, load64(entry), load64(entry + 8), {load32(checksum)}};
        if (chunk.offset > data_end || chunk.size > data_end - chunk.offset ||
            chunk.size > MOST_STORED_BYTES)
            return UNSOUND;
        shards->table[i] = chunk;
    }
    chunks->count = stop;
    return FINE;
}

struct failure locate_next_shard(struct located *chunks) {
    struct shards *shards = chunks->shards;
    if (chunks->count == shards->chunk_count || !shards->spare_files) return FINE;
    size_t number = shards->chunks[chunks->count] / shards->shard_chunks;
    char path[PATH_MAX];
    if (snprintf(path, PATH_MAX, "%s%zu%s", shards->prefix, number, shards->suffix) >= PATH_MAX)
        return UNSOUND;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return UNSOUND;
    struct failure result = locate_in(file, number, chunks);
    if (failed(result))
        close(file);
    else
        shards->spare_files--;
    return result;
}

struct failure read_shard_rows(struct shards *shards, size_t direct, const struct layout *layout,
                               struct selection selection, const struct output *output) {
    size_t rows = shards->chunk_rows = layout->chunk_rows, count = 0;
    size_t most = shards->length / rows + 1;
    if (most > selection.count) most = selection.count;
    size_t *numbers = malloc((most + 1) * sizeof *numbers);
    if (!numbers) return SYSTEM(ENOMEM);
    for (size_t i = 0, start = 0; i < selection.count; i++) {
        size_t row = number_at(selection.rows, i);
        if (row >= shards->length || row < start)
            return free(numbers), MISUSE("the chunks do not ascend within the array");
        if (!count || row - start >= rows) start = (numbers[count++] = row / rows) * rows;
    }
    shards->chunks = numbers, shards->chunk_count = count;
    shards->chunk_bytes = rows * dense_record_bytes(layout);
    shards->table = malloc((count + 1) * sizeof *shards->table);
    shards->ending = malloc(ending_bytes(shards->shard_chunks));
    struct located chunks = {0, (const uint8_t *)shards->table, 0, direct, shards};
    struct failure result = SYSTEM(ENOMEM);
    if (shards->table && shards->ending) result = read_rows(&chunks, layout, selection, output);
    free(numbers), free(shards->table), free(shards->ending);
    return result;
}
