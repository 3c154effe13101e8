/* The kernel as a Python module, on the stable ABI. _kernel.pyi describes each function.
 *
 * A function checks its arguments, and then does all its work without the GIL. Damage to stored
 * bytes is returned as text, a failed read is an OSError, and a wrong argument is a ValueError.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

/* limits.MAX_CHUNK_BYTES. It keeps every product of sizes far from overflowing. */
#define MOST_BYTES ((size_t)1 << 30)
/* Copying this much in vain takes less time than another system call. */
#define RAW_GAP_BYTES 4096
#define OUTPUT "featurestore output"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

bool use_avx2, use_crc_instruction;

static PyObject *misuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return NULL;
}

static PyObject *report(struct failure result) {
    if (result.misuse) return misuse(result.misuse);
    if (result.error_number == ENOMEM) return PyErr_NoMemory();
    if ((errno = result.error_number)) return PyErr_SetFromErrno(PyExc_OSError);
    return Py_BuildValue("z", result.damage);
}

static size_t length(const Py_buffer *buffer) { return (size_t)buffer->len; }

static void release(Py_buffer *buffers, size_t count) {
    for (size_t i = 0; i < count; i++) PyBuffer_Release(&buffers[i]);
}

/* ---- Arguments. */

static int to_layout(PyObject *given, void *result) {
    int encoding, values, compressor;
    Py_ssize_t numbers[3];
    if (!PyArg_Parse(given, "(iinnni)", &encoding, &values, numbers, numbers + 1, numbers + 2,
                     &compressor))
        return 0;
    size_t item = (size_t)numbers[0], width = (size_t)numbers[1], rows = (size_t)numbers[2];
    bool known = (unsigned)encoding <= PACKED_RECORDS && (unsigned)values <= NARROWED &&
                 (unsigned)compressor <= BLOSC;
    bool sized = item && item <= 16 && !(item & (item - 1)) && width && rows &&
                 width <= MOST_BYTES / item && rows <= MOST_BYTES / item / width;
    bool fitting = values == NARROWED ? encoding == PLAIN && item == 2
                                      : values == SAME || (encoding != PLAIN && item == 4);
    if (!known || !sized || !fitting) return misuse("no array has this layout") != NULL;
    *(struct layout *)result = (struct layout){encoding, values, item, width, rows, compressor};
    return 1;
}

/* The result points into the tuple's bytes. */
static bool to_shards(PyObject *given, struct shards *shards) {
    Py_ssize_t id_bytes, author_bytes;
    if (!PyArg_ParseTuple(given, "yyy#y#nnn", &shards->prefix, &shards->suffix, &shards->id,
                          &id_bytes, &shards->authors, &author_bytes, &shards->length,
                          &shards->shard_chunks, &shards->spare_files))
        return false;
    shards->author_count = (size_t)author_bytes / 16;
    bool sized = shards->length <= (size_t)1 << 62 && shards->shard_chunks - 1 < MOST_BYTES;
    return (id_bytes == 16 && shards->author_count && sized) || misuse("no array has these shards");
}

static int to_direct(PyObject *given, void *result) {
    size_t size = *(size_t *)result = PyLong_AsSize_t(given);
    return size <= MOST_BYTES || misuse("that is too much to have in flight");
}

/* The buffers of a list's items, which stay valid until they are freed. */
struct buffers {
    size_t count;
    Py_buffer *each;
};

static void free_buffers(struct buffers buffers) {
    release(buffers.each, buffers.count);
    PyMem_Free(buffers.each);
}

static bool get_buffers(PyObject *list, int flags, struct buffers *buffers) {
    Py_ssize_t count = PyList_Size(list);
    if (count < 0) return false;
    *buffers = (struct buffers){0, PyMem_Calloc((size_t)count + 1, sizeof(Py_buffer))};
    if (!buffers->each) return PyErr_NoMemory() != NULL;
    for (Py_ssize_t i = 0; i < count; i++, buffers->count++) {
        PyObject *item = PyList_GetItem(list, i);
        if (!item || PyObject_GetBuffer(item, &buffers->each[i], flags) < 0) {
            free_buffers(*buffers);
            return false;
        }
    }
    return true;
}

struct held_output {
    struct output output;
    struct buffers buffers;
};

static void free_output(struct held_output *held) {
    free_buffers(held->buffers);
    PyMem_Free(held->output.arrays);
    PyMem_Free(held->output.bounds);
    PyMem_Free(held);
}

static void destroy_output(PyObject *capsule) {
    free_output(PyCapsule_GetPointer(capsule, OUTPUT));
}

static PyObject *py_output(PyObject *module, PyObject *args) {
    PyObject *list, *capsule = NULL;
    Py_ssize_t row_bytes;
    struct buffers buffers;
    if (!PyArg_ParseTuple(args, "On", &list, &row_bytes)) return NULL;
    if (row_bytes < 1) return misuse("a row has at least one byte");
    if (!get_buffers(list, PyBUF_WRITABLE, &buffers)) return NULL;
    struct held_output *held = PyMem_Malloc(sizeof *held);
    if (!held) return free_buffers(buffers), PyErr_NoMemory();
    struct output output = {buffers.count, (size_t)row_bytes,
                            PyMem_Calloc(buffers.count + 1, sizeof *output.arrays),
                            PyMem_Calloc(buffers.count + 1, sizeof *output.bounds)};
    *held = (struct held_output){output, buffers};
    if (!output.arrays || !output.bounds) return free_output(held), PyErr_NoMemory();
    for (size_t i = 0; i < output.count; i++) {
        output.arrays[i] = buffers.each[i].buf;
        output.bounds[i + 1] = output.bounds[i] + length(&buffers.each[i]) / output.row_bytes;
    }
    if (!(capsule = PyCapsule_New(held, OUTPUT, destroy_output))) free_output(held);
    return capsule;
}

/* ---- Reading. */

static struct located located_in(const Py_buffer *table, size_t gap, size_t direct) {
    return (struct located){length(table) / sizeof(struct chunk), table->buf, gap, direct};
}

static PyObject *py_read_chunks(PyObject *module, PyObject *args) {
    Py_buffer buffers[2], *table = buffers, *out = buffers + 1;
    size_t direct;
    struct failure result;
    if (!PyArg_ParseTuple(args, "y*w*O&", table, out, to_direct, &direct)) return NULL;
    struct located chunks = located_in(table, 0, direct);
    Py_BEGIN_ALLOW_THREADS
    result = read_chunks(&chunks, out->buf, length(out));
    Py_END_ALLOW_THREADS
    release(buffers, 2);
    return report(result);
}

static PyObject *py_read_raw(PyObject *module, PyObject *args) {
    Py_buffer table;
    PyObject *capsule;
    size_t direct;
    struct failure result;
    if (!PyArg_ParseTuple(args, "y*OO&", &table, &capsule, to_direct, &direct)) return NULL;
    struct held_output *held = PyCapsule_GetPointer(capsule, OUTPUT);
    if (!held) return release(&table, 1), NULL;
    struct located chunks = located_in(&table, RAW_GAP_BYTES, direct);
    Py_BEGIN_ALLOW_THREADS
    result = read_raw_rows(&chunks, &held->output);
    Py_END_ALLOW_THREADS
    release(&table, 1);
    return report(result);
}

static PyObject *py_decode(PyObject *module, PyObject *args) {
    Py_buffer buffers[5] = {0}, *table = buffers, *memory = buffers + 1;
    Py_buffer *rows = buffers + 2, *places = buffers + 3, *counts = buffers + 4;
    struct layout layout;
    struct shards shards;
    Py_ssize_t first_place;
    size_t direct = 0;
    PyObject *source, *capsule;
    if (!PyArg_ParseTuple(args, "O&Oz*y*z*z*nO|O&", to_layout, &layout, &source, memory, rows,
                          places, counts, &first_place, &capsule, to_direct, &direct))
        return NULL;
    struct held_output *held = PyCapsule_GetPointer(capsule, OUTPUT);
    bool by_path = PyTuple_Check(source);
    if (!held || (by_path ? !to_shards(source, &shards) : PyObject_GetBuffer(source, table, 0) < 0))
        return release(buffers, 5), NULL;
    struct selection selection = {length(rows) / 8, (size_t)first_place, rows->buf, places->buf,
                                  counts->buf};
    struct located chunks = located_in(table, 0, direct);
    struct failure result = {0};
    Py_BEGIN_ALLOW_THREADS
    if ((places->buf && places->len != rows->len) || (counts->buf && counts->len != rows->len))
        result.misuse = "rows, places and counts differ in length";
    else if (by_path)
        result = read_shard_rows(&shards, direct, &layout, selection, &held->output);
    else if (!memory->buf)
        result = read_rows(&chunks, &layout, selection, &held->output);
    else if (length(table) < 8)
        result.misuse = "the chunks have no bounds";
    else
        result = place_rows(memory->buf, length(memory), table->buf, length(table) / 8 - 1, &layout,
                            selection, &held->output);
    Py_END_ALLOW_THREADS
    release(buffers, 5);
    return report(result);
}

static struct failure nonzeros(const struct layout *layout, const Py_buffer buffers[5]) {
    const Py_buffer *records = buffers, *bounds = buffers + 1, *data = buffers + 2;
    const Py_buffer *columns = buffers + 3, *ends = buffers + 4;
    size_t stored = dense_record_bytes(layout) - (layout->values == INT8 ? 4 : 0);
    size_t room = length(records) / (stored / layout->width), total = 0, start = 0;
    if (layout->encoding == PLAIN) return MISUSE("these are not records");
    if (length(data) / layout->item_bytes < room || length(columns) / 4 < room ||
        ends->len != bounds->len)
        return (struct failure){.misuse = "the matrix has too little room"};
    for (size_t i = 0; i < length(bounds) / 8; i++) {
        size_t stop = load64((const uint8_t *)bounds->buf + 8 * i), count;
        if (stop < start || stop > length(records))
            return (struct failure){.misuse = "a record lies outside its buffer"};
        const uint8_t *record = (const uint8_t *)records->buf + start;
        damage problem = record_nonzeros(layout, record, stop - start,
                                         (uint8_t *)data->buf + total * layout->item_bytes,
                                         (uint8_t *)columns->buf + total * 4, &count);
        if (problem) return (struct failure){.damage = problem};
        start = stop, total += count;
        memcpy((uint8_t *)ends->buf + 8 * i, &total, 8);
    }
    return (struct failure){0};
}

static PyObject *py_nonzeros(PyObject *module, PyObject *args) {
    Py_buffer b[5];
    struct layout layout;
    struct failure result;
    if (!PyArg_ParseTuple(args, "O&y*y*w*w*w*", to_layout, &layout, b, b + 1, b + 2, b + 3, b + 4))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    result = nonzeros(&layout, b);
    Py_END_ALLOW_THREADS
    release(b, 5);
    return report(result);
}

/* ---- Writing. */

static struct failure pack(const struct layout *layout, const Py_buffer buffers[3]) {
    const Py_buffer *rows = buffers, *out = buffers + 1, *ends = buffers + 2;
    size_t count = length(ends) / 8, row_bytes = layout->width * layout->item_bytes;
    size_t table = layout->encoding == PACKED_RECORDS ? 4 * layout->chunk_rows : 0;
    size_t most = table + layout->chunk_rows * dense_record_bytes(layout);
    if (length(rows) / row_bytes / layout->chunk_rows != count ||
        length(out) < count * most + PACK_SLACK || layout->encoding < DENSE_RECORDS)
        return (struct failure){.misuse = "the rows, the chunks and their room do not match"};
    uint8_t *scratch = malloc(pack_scratch_bytes(layout)), *bytes = out->buf;
    if (!scratch) return (struct failure){.error_number = ENOMEM};
    const uint8_t *row = rows->buf;
    for (size_t chunk = 0, start = 0; chunk < count; chunk++) {
        size_t size = 0;
        for (size_t i = 0; i < layout->chunk_rows; i++, row += row_bytes) {
            size += pack_record(layout, row, bytes + start + table + size, scratch);
            if (table) store32(bytes + start + 4 * i, (uint32_t)size);
        }
        start += table + size;
        memcpy((uint8_t *)ends->buf + 8 * chunk, &start, 8);
    }
    free(scratch);
    return (struct failure){0};
}

static PyObject *py_pack(PyObject *module, PyObject *args) {
    Py_buffer b[3];
    struct layout layout;
    struct failure result;
    if (!PyArg_ParseTuple(args, "O&y*w*w*", to_layout, &layout, b, b + 1, b + 2)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    result = pack(&layout, b);
    Py_END_ALLOW_THREADS
    release(b, 3);
    return report(result);
}

static PyObject *py_checksums(PyObject *module, PyObject *list) {
    struct buffers buffers;
    if (!get_buffers(list, PyBUF_SIMPLE, &buffers)) return NULL;
    PyObject *result = PyBytes_FromStringAndSize(NULL, 4 * (Py_ssize_t)buffers.count);
    if (result) {
        uint8_t *out = (uint8_t *)PyBytes_AsString(result);
        Py_BEGIN_ALLOW_THREADS
        for (size_t i = 0; i < buffers.count; i++)
            store32(out + 4 * i, crc32c(buffers.each[i].buf, length(&buffers.each[i])));
        Py_END_ALLOW_THREADS
    }
    free_buffers(buffers);
    return result;
}

/* ---- The module. */

static PyObject *py_vectors(PyObject *module, PyObject *nothing) {
    return Py_BuildValue("z", use_avx2 ? "AVX2" : use_crc_instruction ? "ARM CRC" : NULL);
}

static void allow_vectors(bool allowed) {
#ifdef AVX2
    use_avx2 = allowed && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("sse4.2") &&
               __builtin_cpu_supports("popcnt");
    use_crc_instruction = use_avx2;
#elif defined(__ARM_FEATURE_CRC32)
    use_crc_instruction = allowed;
#elif defined(__aarch64__) && defined(__linux__)
    use_crc_instruction = allowed && (getauxval(AT_HWCAP) & HWCAP_CRC32);
#endif
}

static PyObject *py_allow_vectors(PyObject *module, PyObject *allowed) {
    allow_vectors(allowed == Py_True);
    Py_RETURN_NONE;
}

static PyObject *py_link(PyObject *module, PyObject *args) {
    unsigned long long at[4];
    if (!PyArg_ParseTuple(args, "KKKK", at, at + 1, at + 2, at + 3)) return NULL;
    library = (struct library){(void *)at[0], (void *)at[1], (void *)at[2], (void *)at[3]};
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"output", py_output, METH_VARARGS, NULL},
    {"read_chunks", py_read_chunks, METH_VARARGS, NULL},
    {"read_raw", py_read_raw, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"nonzeros", py_nonzeros, METH_VARARGS, NULL},
    {"pack", py_pack, METH_VARARGS, NULL},
    {"checksums", py_checksums, METH_O, NULL},
    {"vectors", py_vectors, METH_NOARGS, NULL},
    {"allow_vectors", py_allow_vectors, METH_O, NULL},
    {"link", py_link, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel",
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void) {
    crc32c_init();
    files_init();
    records_init();
    allow_vectors(true);
    return PyModuleDef_Init(&definition);
}
