/* Reading chunks from files, with many reads in flight on one thread.
 *
 * Chunks that follow each other make a run. Runs are requested ahead, and then used in order. A
 * request is a direct read, by Linux's asynchronous I/O, or else advice to fill the page cache.
 * io_uring would do the same, but Docker forbids it by default.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "kernel.h"

/* A run of this size stays in a core's own cache. */
#define RUN_BYTES ((size_t)128 << 10)
#define MOST_RUNS 64
/* The offset, size and buffer of a direct read are multiples of this. */
#define PAGE ((size_t)4096)
#define HUGE_PAGE ((size_t)2 << 20)

/* The chunks from the last run to `stop`, which lie within `size` bytes of one file. */
struct run {
    int descriptor;
    size_t offset, size, stop;
    size_t start; /* Of its pages in the buffer, counted on through each turn of the ring. */
    bool in_flight, has_arrived;
};

struct queue {
    struct run runs[MOST_RUNS];
    size_t head, tail;
    /* Direct reads use the buffer as a ring, which is taken up to `end`. Others use its start. */
    uint8_t *buffer;
    size_t room, end;
    bool direct;
    unsigned long context; /* For asynchronous I/O, or 0. */
};

INLINE struct run *run_number(struct queue *queue, size_t i) { return &queue->runs[i % MOST_RUNS]; }
INLINE size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }
INLINE size_t span_of(const struct run *run) { return whole_pages(run->offset % PAGE + run->size); }
INLINE uint8_t *pages_of(const struct queue *queue, const struct run *run) {
    return queue->buffer + run->start % queue->room;
}

#ifdef __linux__
#include <linux/aio_abi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>

/* Destroying a context takes tens of milliseconds, and a new buffer has to be cleared, so the
 * queues of direct reads are kept. A child inherits no context. */
#define MOST_IDLE 256
static struct queue *_Atomic idle[MOST_IDLE];

static void forget_queues(void) {
    for (int i = 0; i < MOST_IDLE; i++) idle[i] = NULL;
}

void files_init(void) { pthread_atfork(NULL, NULL, forget_queues); }

/* Return an empty queue for direct reads, or NULL if the system has none to give. */
static struct queue *take_queue(void) {
    struct queue *queue = NULL;
    for (int i = 0; i < MOST_IDLE && !queue; i++) queue = atomic_exchange(&idle[i], NULL);
    if (!queue && !(queue = calloc(1, sizeof *queue))) return NULL;
    if (!queue->context && syscall(SYS_io_setup, MOST_RUNS, &queue->context))
        return free(queue->buffer), free(queue), NULL;
    queue->head = queue->tail = 0, queue->direct = true;
    return queue;
}

static void keep_queue(struct queue *queue) {
    for (int i = 0; i < MOST_IDLE && queue; i++) queue = atomic_exchange(&idle[i], queue);
    if (queue) syscall(SYS_io_destroy, queue->context), free(queue->buffer), free(queue);
}

static bool set_direct(int descriptor, bool direct) {
    return fcntl(descriptor, F_SETFL, direct ? O_DIRECT : 0) == 0;
}

/* Request the runs from `first` on. One that is refused is left for an ordinary read. */
static void request(struct queue *queue, size_t first) {
    struct iocb reads[MOST_RUNS], *list[MOST_RUNS];
    long count = 0;
    for (size_t i = first; i < queue->tail; i++) {
        struct run *run = run_number(queue, i);
        if (!queue->context || !set_direct(run->descriptor, true)) {
            posix_fadvise(run->descriptor, (off_t)run->offset, (off_t)run->size,
                          POSIX_FADV_WILLNEED);
            continue;
        }
        reads[count] = (struct iocb){.aio_data = i,
                                     .aio_lio_opcode = IOCB_CMD_PREAD,
                                     .aio_fildes = (uint32_t)run->descriptor,
                                     .aio_buf = (uintptr_t)pages_of(queue, run),
                                     .aio_nbytes = span_of(run),
                                     .aio_offset = (int64_t)(run->offset / PAGE * PAGE)};
        list[count] = &reads[count], count++;
    }
    if (count) count = syscall(SYS_io_submit, queue->context, count, list);
    for (long i = 0; i < count; i++) run_number(queue, reads[i].aio_data)->in_flight = true;
}

static void await(struct queue *queue, const struct run *wanted) {
    struct io_event events[MOST_RUNS];
    while (wanted->in_flight) {
        long count = syscall(SYS_io_getevents, queue->context, 1L, (long)MOST_RUNS, events, NULL);
        if (count < 0 && errno != EINTR) {
            /* This waits for the disk to leave the buffer. Ordinary reads do the rest. */
            syscall(SYS_io_destroy, queue->context), queue->context = 0;
            for (size_t i = 0; i < MOST_RUNS; i++) queue->runs[i].in_flight = false;
        }
        for (long i = 0; i < count; i++) {
            struct run *run = run_number(queue, events[i].data);
            run->in_flight = false;
            run->has_arrived = events[i].res >= (int64_t)(run->offset % PAGE + run->size);
        }
    }
}
#else
void files_init(void) {}
static struct queue *take_queue(void) { return NULL; }
static void keep_queue(struct queue *queue) {}
static bool set_direct(int descriptor, bool direct) { return false; }
static void request(struct queue *queue, size_t first) {}
static void await(struct queue *queue, const struct run *wanted) {}
#endif

static bool read_if_cached(const struct run *run, uint8_t *out) {
#ifdef RWF_NOWAIT
    struct iovec buffer = {out, run->size};
    ssize_t got = preadv2(run->descriptor, &buffer, 1, (off_t)run->offset, RWF_NOWAIT);
    return got == (ssize_t)run->size;
#else
    return false;
#endif
}

struct failure read_exactly(int descriptor, uint8_t *out, size_t size, size_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(descriptor, out + done, size - done, (off_t)(offset + done));
        if (got > 0)
            done += (size_t)got;
        else if (got == 0)
            return DAMAGE("its shard is cut short");
        else if (errno != EINTR)
            return SYSTEM(errno);
    }
    return FINE;
}

static struct run run_at(const struct located *chunks, size_t first) {
    struct chunk head = chunk_at(chunks, first);
    struct run run = {(int)head.descriptor, head.offset, head.size, first + 1};
    for (; run.stop < chunks->count; run.stop++) {
        struct chunk next = chunk_at(chunks, run.stop);
        /* It comes out huge if the next chunk lies before the run. */
        size_t start = next.offset - run.offset;
        if (next.descriptor != head.descriptor || start > run.size + chunks->gap) break;
        if (start + next.size > RUN_BYTES) break;
        if (start + next.size > run.size) run.size = start + next.size;
    }
    return run;
}

/* A disk pays for each physical piece of a direct read's buffer, so that should have huge pages. */
static uint8_t *new_buffer(size_t size, bool direct) {
    size_t page = direct && size >= HUGE_PAGE / 4 ? HUGE_PAGE : PAGE;
    void *buffer;
    if (posix_memalign(&buffer, page, size = (size + page - 1) / page * page)) return NULL;
#ifdef MADV_HUGEPAGE
    if (page == HUGE_PAGE) madvise(buffer, size, MADV_HUGEPAGE);
#endif
    return buffer;
}

/* Add runs to the queue until it has `depth` of them, or the buffer or the open files run out. */
static struct failure fill(struct queue *queue, struct located *chunks, size_t depth) {
    while (queue->tail - queue->head < depth) {
        bool is_empty = queue->head == queue->tail;
        size_t first = queue->tail ? run_number(queue, queue->tail - 1)->stop : 0;
        if (first == chunks->count && chunks->shards) {
            struct failure result = locate_next_shard(chunks);
            if (failed(result)) return result;
        }
        if (first == chunks->count) break;
        struct run run = run_at(chunks, first);
        size_t span = span_of(&run);
        size_t least = queue->direct ? whole_pages(chunks->direct) : PAGE;
        if (span > queue->room || least > queue->room) {
            /* Only direct reads have the buffer in use while they wait in the queue. */
            if (queue->direct && !is_empty) break;
            free(queue->buffer);
            queue->buffer = new_buffer(queue->room = span > least ? span : least, queue->direct);
            if (!queue->buffer) return queue->room = 0, SYSTEM(ENOMEM);
        }
        if (queue->direct && !is_empty) {
            size_t left = queue->room - queue->end % queue->room;
            run.start = queue->end + (span > left ? left : 0);
            if (run.start + span - run_number(queue, queue->head)->start > queue->room) break;
        }
        queue->end = run.start + span;
        *run_number(queue, queue->tail++) = run;
    }
    return FINE;
}

/* If chunk `i` is the last of its file, close the file, or leave it as its owner gave it. */
static void release(struct located *chunks, size_t i) {
    size_t descriptor = chunk_at(chunks, i).descriptor;
    if (i + 1 < chunks->count && chunk_at(chunks, i + 1).descriptor == descriptor) return;
    if (chunks->shards)
        close((int)descriptor), chunks->shards->spare_files++;
    else if (chunks->direct)
        set_direct((int)descriptor, false);
}

static struct failure visit_runs(struct queue *queue, struct located *chunks, visitor *visit,
                                 void *state) {
    struct failure result = FINE;
    bool cached = !queue->direct;
    size_t next = 0, requested = 0, low = 0;
    while (!failed(result)) {
        /* Requests cost less in batches, so the queue may first shrink by a quarter. */
        if (queue->tail - queue->head <= low) {
            if (failed(result = fill(queue, chunks, cached ? 1 : MOST_RUNS))) break;
            if (!cached) request(queue, requested);
            requested = queue->tail, low = (queue->tail - queue->head) * 3 / 4;
        }
        if (queue->head == queue->tail) break;
        struct run *run = run_number(queue, queue->head);
        uint8_t *bytes = pages_of(queue, run) + (queue->direct ? run->offset % PAGE : 0);
        if (cached && !read_if_cached(run, bytes)) {
            cached = false, requested = queue->head, low = MOST_RUNS;
            continue;
        }
        await(queue, run);
        if (!cached && !run->has_arrived) {
            if (queue->direct) set_direct(run->descriptor, false);
            result = read_exactly(run->descriptor, bytes, run->size, run->offset);
        }
        for (; next < run->stop && !failed(result); release(chunks, next++)) {
            struct chunk chunk = chunk_at(chunks, next);
            result = visit(state, chunk, bytes + (chunk.offset - run->offset));
        }
        queue->head++;
    }
    for (; queue->head < queue->tail; queue->head++) await(queue, run_number(queue, queue->head));
    while (next < chunks->count) release(chunks, next++);
    return result;
}

struct failure each_chunk(struct located *chunks, visitor *visit, void *state) {
    for (size_t i = 0; i < chunks->count; i++) {
        struct chunk chunk = chunk_at(chunks, i);
        if (chunk.descriptor > INT32_MAX || chunk.offset > INT64_MAX / 2 ||
            chunk.size > MOST_STORED_BYTES)
            return MISUSE("a chunk's place in its file is impossible");
    }
    struct queue *queue = chunks->direct ? take_queue() : NULL, buffered = {0};
    if (!queue) queue = &buffered;
    struct failure result = visit_runs(queue, chunks, visit, state);
    if (queue->room != whole_pages(chunks->direct) || !queue->direct)
        free(queue->buffer), queue->buffer = NULL, queue->room = 0;
    if (queue->direct) keep_queue(queue);
    return result;
}
