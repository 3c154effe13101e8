"""How `memory` is divided. Every share of it is worked out here, and nowhere else.

All sizes are bytes. The shares under one heading are alive together, so they sum to at most the
whole. Callers may cap a share at the size beyond which they gain no speed.
"""

# ---- Reading an epoch: two windows, parts of two more, resident columns and shard indices.

# The row numbers, permutations and sort keys that a row needs while its window is read. Like
# `window_bytes`, it fixes the seeded orders, so it cannot change.
INDEX_BYTES = 40
# The same for each item that `draw` takes from a ragged row.
DRAWN_INDEX_BYTES = 128


def window_bytes(memory: int) -> int:
    """One window is in use while the next is read, and a third is left for all else."""
    return max(memory // 3, 1)


def memory_for_window(size: int) -> int:
    """Return the `memory` whose windows have this size."""
    return 3 * size


def read_ahead_bytes(memory: int) -> float:
    """Two windows, and a little more: a rank's rows may begin or end in a small part of one."""
    return memory * 0.75


def resident_bytes(memory: int) -> float:
    """Narrow columns, such as labels, that are decoded once for a whole shuffled epoch."""
    return memory / 8


def shard_index_bytes(memory: int) -> int:
    """The indices of shards, which every window of a shuffle would otherwise read again."""
    return memory // 32


def direct_read_bytes(memory: int) -> int:
    """Reads past the page cache that are in flight, on all threads together."""
    return memory // 32


def long_text_bytes(memory: int) -> int:
    """How far the strings of a window may pass their mean length, before it is read in parts."""
    return memory // 32


def undrawn_bytes(memory: int) -> int:
    """Whole rows of a fixed column, from which `draw` or `crop` is about to take some items."""
    return memory // 16


def scan_batch_bytes(memory: int) -> int:
    """A batch of a pass in stored order. Several are read ahead of the one in use."""
    return memory // 8


def least_block_bytes(columns: int) -> int:
    """The least to read, sort or write at a time, even beyond `memory`.

    Each block has a fixed cost for each column. If blocks did not grow with many columns, the time
    would grow with the square of their number.
    """
    return (16 << 10) * max(columns - 32, 0)


def loader_queue_bytes(memory: int) -> int:
    """Finished batches of tensors that wait for the training loop."""
    return memory // 8


def threads_within(memory: int, each: int, most: int) -> int:
    """Return how many threads fit, if each holds this much."""
    return max(min(memory // each, most), 1)


def equal_share(memory: int, among: int) -> int:
    """What each of several readers, sources or threads gets when they run side by side."""
    return max(memory // among, 1)


# ---- Writing: half for the source of the rows, and half for the arrays that take them.


def source_memory(memory: int) -> int:
    return max(memory // 2, 1)


def appender_memory(memory: int, arrays: int) -> int:
    return memory // (2 * arrays)


def encode_memory(memory: int, arrays: int) -> int:
    """Arrays encode in turn, so only the rows that they hold back need a share each."""
    return appender_memory(memory, min(arrays, 8))


def sort_memory(memory: int) -> int:
    """A shuffle reads, holds a window, sorts it into a copy, and writes that: a quarter each."""
    return max(memory // 4, 1)


def rewrite_rows(memory: int) -> int:
    """The rows of an update or delete that are numbered at a time, beside reading and writing."""
    return max(memory // (8 * INDEX_BYTES), 1024)


# ---- One array's appender.


def pending_bytes(memory: int) -> int:
    """Rows of small appends, which are collected until they are worth encoding."""
    return memory // 4


def encode_task_bytes(memory: int) -> int:
    """The rows that one thread converts and encodes at a time."""
    return memory // 16


def encode_ahead_bytes(memory: int) -> int:
    """How far encoding may run ahead of a slow disk."""
    return memory // 2


def unwritten_bytes(memory: int) -> int:
    """Encoded chunks, which are collected into fewer writes."""
    return memory // 8


# ---- One source.


def source_batch_bytes(memory: int) -> int:
    """A batch is being written, the next is being read, and conversion may copy both."""
    return memory // 4


def file_read_bytes(memory: int) -> int:
    """The rows that are read from one file at a time, before they are joined into a batch."""
    return max(memory // 8, 1)


def file_prefetch(memory: int, largest: int, threads: int) -> tuple[int, int]:
    """Return what a job that reads files may hold, and how many such jobs may wait.

    Together they take a third. A job holds the largest file, if that leaves room for other jobs.
    """
    each = max(min(largest, memory // 8), memory // (6 * threads), 1)
    return each, max(memory // (3 * each), 2)


# ---- Learning, beside an epoch.


def minibatch_bytes(memory: int) -> int:
    """A minibatch in float64. Learners make a few copies of it."""
    return memory // 16


def sgd_batch_bytes(memory: int) -> int:
    """A minibatch as it is, since SGD makes no copy of it."""
    return memory // 4


def validation_memory(memory: int) -> int:
    """Two thirds are held by the training rows that were read ahead."""
    return max(memory // 3, 1)


def array_block_bytes(memory: int) -> int:
    """Blocks of a NumPy array: 64 to a window, so that a shuffle draws on many places."""
    return memory // 192


def input_memory(memory: int, growth: float) -> int:
    """The budget for reading a transform's input, if its output is `growth` times as large."""
    return max(int(memory / max(growth, 1)), 1)


def kept_rows_bytes(memory: int) -> int:
    """Data this small is read once for all of a solver's passes, in the room of one window."""
    return window_bytes(memory)


_LEAST_TO_KEEP = 16 << 20


def kept_batch_shares(memory: int) -> tuple[int, int]:
    """Return the bytes of larger data that are kept, and the `memory` for reading the rest.

    With the two windows of that reading, they take the room of two ordinary ones. A small budget
    keeps nothing, since windows of under a few chunks cost more than the kept rows save.
    """
    return (memory // 2, memory // 4) if memory >= _LEAST_TO_KEEP else (0, memory)


# ---- The exact solvers. These are costs of the model, so they come on top of `memory`.


def scatter_bytes(memory: int) -> int:
    """A matrix of features by features, beyond the size that is always allowed."""
    return memory


def class_scatter_bytes(memory: int) -> int:
    """Such a matrix for each class, which halves the passes of logistic regression.

    The floor holds ten classes of 2,048 features.
    """
    return max(memory, 192 << 20)


def sketch_bytes(memory: int) -> int:
    """The sample of rows that stands in for those matrices where they would be too large."""
    return memory


def history_bytes(memory: int) -> int:
    """The steps that L-BFGS remembers, of all the models that are fitted together."""
    return memory


def joint_models_bytes(memory: int) -> int:
    """Candidates and folds that share passes. Those that would take more get passes of their own.

    The floor lets ten folds of 4,096 features share a pass, however small `memory` is.
    """
    return max(memory, 2 << 30)


# ---- xgboost: half for reading, and half for the sample that places the bins, or for pages.


def booster_read_memory(memory: int) -> int:
    return max(memory // 2, 1)


def bin_sample_bytes(memory: int) -> int:
    return memory // 2


def page_bytes(memory: int) -> int:
    """A batch in float32. xgboost makes a few copies of it on the way to a page."""
    return memory // 8


# ---- Nearest neighbours of many rows: half for those rows, and half for the pass that they share.


def neighbor_query_bytes(memory: int) -> int:
    return memory // 2


def neighbor_read_memory(memory: int) -> int:
    return max(memory // 2, 1)


def audit_query_bytes(memory: int) -> int:
    """An audit's queries. The next group is read while the last is still held."""
    return memory // 4


def doubt_sample_bytes(memory: int) -> int:
    """The rows that an audit's classifier learns from. Nothing is read while it does."""
    return memory


# ---- Searching an index, whose codes come on top: half for candidates, and half for their rows.


def candidate_pairs(memory: int) -> int:
    """A pair of a query and a candidate takes 128 bytes while pairs are sorted."""
    return memory // (2 * 128)


def rescored_rows_bytes(memory: int) -> int:
    return memory // 4


# ---- Exporting: half for reading, and half for encoding, which makes several copies of a batch.


def export_read_memory(memory: int) -> int:
    return max(memory // 2, 1)


# ---- Exploring: half for a sample, and a quarter for the pass that collects it.


def sample_bytes(memory: int) -> int:
    return memory // 2


def sample_read_memory(memory: int) -> int:
    return max(memory // 4, 1)


def pooled_sample_bytes(memory: int) -> int:
    """Ragged rows are pooled as they pass, so this limits the time of a sample, not its memory."""
    return 4 * memory


# ---- Searching a column: each thread has a window, widened copies, scores and candidates.


def matrix_shares(memory: int, most: int) -> tuple[int, int]:
    """Return the threads and their windows, which gain no speed beyond 8 MB."""
    threads = threads_within(memory, 32 << 20, most)
    return threads, min(equal_share(memory, 8 * threads), 8 << 20)


# ---- Statistics of each feature: each thread has its partial result, a window and temporaries.


def reduction_shares(memory: int, result: int, most: int) -> tuple[int, int]:
    """Return the threads and their windows. One result that leaves no room comes on top."""
    threads = threads_within(memory, result + (24 << 20), most)
    each = memory // threads
    return threads, max(max(each - result, each // 4) // 4, 1)


def class_statistics_bytes(memory: int) -> int:
    """The largest table by class. The floor holds 1,000 classes of 4,096 features."""
    return max(memory, 256 << 20)


# ---- A precision report.


def report_sample_bytes(memory: int) -> int:
    """The sample is held as stored, as rounded, and as their difference."""
    return memory // 3


def report_chunks_bytes(memory: int) -> int:
    """Whole chunks, which are compressed to estimate the size on disk."""
    return memory // 8
