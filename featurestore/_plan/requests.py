"""Which chunks of an array on an object store to fetch together."""

import numpy as np

from featurestore._base.rows import Indices
from featurestore._format.schema import ArraySpec

# All of these are stored bytes, judged by the array's mean chunk.
# Longer runs are cut up, and fetched side by side.
_REQUEST_BYTES = 4 << 20
# Fetching this much in vain takes less time than another request.
_GAP_BYTES = 512 << 10
# The caches hold pages of consecutive chunks, so that their entries are neither tiny nor many.
_PAGE_BYTES = 512 << 10
# A task reads from this many spans of a stage, and about this much.
_TASK_SPANS = 8
_TASK_BYTES = 512 << 10
_LABEL_BYTES = 8 << 20
_LABEL_ROW_BYTES = 192
# What a process keeps of the indices of shards.
INDEX_CACHE_BYTES = 16 << 20


def is_like_labels(spec: ArraySpec) -> bool:
    """Whether an array is like labels or ids: every window needs it, and it is cheap to keep."""
    return spec.row_bytes <= _LABEL_ROW_BYTES and spec.stored_bytes <= _LABEL_BYTES


def requests_for_run(spec: ArraySpec) -> int:
    """Return the requests for a run of chunks: one more where the indices are too many to keep."""
    return 1 + (spec.shard_count * spec.index_bytes > INDEX_CACHE_BYTES // 2)


def stored_chunk_bytes(spec: ArraySpec) -> int:
    return max(spec.stored_bytes // -(-spec.length // spec.chunk_rows), 1)


def page_chunks(spec: ArraySpec) -> int:
    """Return the chunks in a page: a power of two, so that no page lies in two shards."""
    count = max(_PAGE_BYTES // stored_chunk_bytes(spec), 1)
    return min(1 << (count.bit_length() - 1), spec.shard_chunks)


def cut_requests(spec: ArraySpec, chunks: Indices, page: int) -> list[int]:
    """Return the bounds that cut ascending chunks into requests, each of whole pages of a shard."""
    pages, page_bytes = chunks // page, page * stored_chunk_bytes(spec)
    apart = (np.diff(pages) - 1) * page_bytes > _GAP_BYTES
    starts = np.append(True, apart | (np.diff(chunks // spec.shard_chunks) > 0))
    # Cut each run into equal parts, as a remainder would be a request for very little.
    run = np.cumsum(starts) - 1
    first = pages[starts]
    span = pages[np.append(starts[1:], True)] - first + 1
    parts = -(-span * page_bytes // _REQUEST_BYTES)
    part = (pages - first[run]) * parts[run] // span[run]
    starts[1:] |= np.diff(part) != 0
    return [*np.flatnonzero(starts).tolist(), len(chunks)]


def cut_spans(spec: ArraySpec, chunks: Indices, span: int) -> list[int]:
    """Return the bounds that cut ascending chunks into tasks, each within a shard."""
    shards, slots = np.divmod(chunks, spec.shard_chunks)
    firsts = np.flatnonzero(np.diff(shards * spec.shard_chunks + slots // span, prepend=-1))
    by_spans = np.arange(len(firsts)) // _TASK_SPANS
    by_bytes = firsts * stored_chunk_bytes(spec) // _TASK_BYTES
    starts = np.diff(shards[firsts] + by_spans + by_bytes, prepend=-1) > 0
    return [*firsts[starts].tolist(), len(chunks)]
