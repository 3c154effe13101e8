"""Minibatches, sliced from blocks while the next block is read."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeAlias

import numpy as np

from featurestore._base.interrupts import check_interrupt
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array
from featurestore._base.threads import limit_threads, prefetch, thread_count
from featurestore._compute.data import POSITION, Block, Data, LazyBlock
from featurestore._errors import SchemaError
from featurestore._plan.budget import minibatch_bytes
from featurestore._plan.plan import Order

# Is told how many more rows are done.
Advance: TypeAlias = Callable[[int], object]

# Batches of this size make a call's overhead small, and still fit in the CPU's cache.
_BATCH_BYTES = (1 << 20, 16 << 20)


def batch_rows(width: int, memory: int) -> int:
    """Return a batch size that leaves room for a few float64 copies of the batch."""
    return max(int(np.clip(minibatch_bytes(memory), *_BATCH_BYTES)) // (8 * width), 1)


def cut(rows: int, size: int, least: int = 1) -> Iterator[int]:
    """Yield batch sizes that sum to `rows`. A rest of under `least` rows joins the last batch."""
    while rows:
        count = rows if rows < size + least else size
        yield count
        rows -= count


def features(rows: Array) -> Array:
    """Return rows flattened to 2-D, with float16 widened. A column of texts stays 1-D."""
    if rows.dtype == object and rows.ndim == 1:
        return rows
    flat = rows.reshape(len(rows), -1)
    return flat.astype(np.float32) if flat.dtype == np.float16 else flat


def targets(rows: Array) -> Array:
    """Return 1-D values for one target, and 2-D for several."""
    flat = features(rows)
    return flat.ravel() if flat.size == len(flat) else flat


def through(steps: Sequence[Any], rows: Any, *, copy: bool = False) -> Any:
    """Return the output of fitted transformers in turn, which may be sparse.

    Pass `copy` if others will use the rows, which a transformer with copy=False would change.
    """
    out = rows.copy() if copy and steps else rows
    for step in steps:
        out = step.transform(out)
    return out


def as_dense(rows: Any) -> Array:
    """Return a model's output, which may be a sparse matrix or a DataFrame, as an array."""
    return np.asarray(rows.toarray() if hasattr(rows, "toarray") else rows)


class Stream:
    """Hands out rows in any amounts. It holds one block, and reads the next on a thread."""

    def __init__(self, blocks: Iterable[LazyBlock]) -> None:
        self._threads = thread_count()
        self._waiting = self._starved = True
        self._blocks = prefetch(self._compute_all(blocks))
        self._rest: Block = {}

    def _compute_all(self, blocks: Iterable[LazyBlock]) -> Generator[Block, None, None]:
        try:
            yield from map(self._compute, blocks)
        finally:
            # Its temporary files would otherwise last as long as an error's traceback.
            if isinstance(blocks, Generator):
                blocks.close()

    def _compute(self, lazy: LazyBlock) -> Block:
        # The cores belong to the learner's BLAS or OpenMP threads, unless it is waiting for rows.
        with limit_threads(self._threads if self._starved else max(self._threads // 4, 1)):
            block = lazy()
        self._starved = self._waiting
        return block

    def peek(self) -> Block:
        """Return what is left of the current block, or else the next one."""
        if not self._rest:
            self._waiting = True
            self._rest = next(self._blocks)
            self._waiting = False
        return self._rest

    def take(self, count: int) -> Block:
        """Return the next rows. They are a view, unless they reach the end of a block."""
        out: Block = {}
        done = 0
        while done < count:
            held = len(self.peek()[POSITION])
            step = min(held, count - done)
            if step == count < held:
                out = {role: np.asarray(rows[:step]) for role, rows in self._rest.items()}
            else:
                # A copy, so that the caller's last batch does not keep a third block alive.
                out = out or {
                    role: np.empty((count, *rows.shape[1:]), rows.dtype)
                    for role, rows in self._rest.items()
                }
                for role in out:
                    out[role][done : done + step] = self._rest[role][:step]
            self._rest = {r: rows[step:] for r, rows in self._rest.items()} if step < held else {}
            done += step
        return out

    def close(self) -> None:
        self._rest = {}
        self._blocks.close()


def batches(stream: Stream, sizes: Iterable[int], advance: Advance) -> Generator[Block, None, None]:
    """Yield batches in the form that a learner takes. Widening a batch at a time saves memory."""
    for size in sizes:
        yield {
            role: features(rows) if role == "x" else targets(rows)
            for role, rows in stream.take(size).items()
        }
        advance(size)


@contextmanager
def scan(
    data: Data,
    memory: int,
    *,
    size: int | None = None,
    label: str | None = None,
    advance: Advance | None = None,
) -> Iterator[Iterator[Block]]:
    """Give the batches of one pass in the data's own order. With a `label`, show progress."""
    size = size or batch_rows(data.width() if "x" in data else 8, memory)
    with (
        closing(Stream(data.blocks(Order(memory)))) as stream,
        progress_bar(label or "", len(data), enabled=bool(label)) as bar,
    ):
        yield batches(stream, cut(len(data), size), advance or bar)


def collect(parts: Iterable[Array], most: int) -> Array:
    """Concatenate arrays of at most so many rows in all, without holding them all twice."""
    out, done = None, 0
    for rows in parts:
        out = np.empty((most, *rows.shape[1:]), rows.dtype) if out is None else out
        if rows.dtype != out.dtype:  # Later rows may hold longer strings than the first.
            out = out.astype(np.result_type(out, rows), copy=False)
        out[done : done + len(rows)] = rows
        done += len(rows)
        check_interrupt()
    assert out is not None
    return out[:done]


def gather(data: Data, role: str, memory: int) -> Array:
    """Return all the values of a narrow role, such as the labels."""
    texts: dict[str, str] = {}

    def shared(values: Array) -> Array:
        """Keep one object for each text, since each takes 50 bytes or more."""
        if values.dtype != object or role == "x":
            return values
        items = (texts.setdefault(v, v) if isinstance(v, str) else v for v in values.flat)
        return np.fromiter(items, object, values.size).reshape(values.shape)

    with scan(data.only(role), memory) as blocks:
        return collect((shared(block[role]) for block in blocks), len(data))


def sample(data: Data, count: int, generator: np.random.Generator) -> Data:
    """Return `count` rows, one from each of as many equal ranges, or else all rows."""
    if len(data) <= count:
        return data
    bounds = np.linspace(0, len(data), count + 1).astype(np.int64)
    return data.take(generator.integers(bounds[:-1], bounds[1:]))


def require_finite(data: Data, role: str, memory: int) -> None:
    """Refuse NaN and infinity, naming the first row that holds one. It reads up to that row."""
    done = 0
    with scan(data.only(role), memory) as blocks:
        for batch in blocks:
            refuse_values(data, role, done, batch[role], ~np.isfinite(batch[role]))
            done += len(batch[role])


def require_weights(data: Data, memory: int) -> None:
    """Refuse weights that are all zero. It reads up to the first that is not."""
    if "sample_weight" in data and len(data):
        with scan(data.only("sample_weight"), memory) as blocks:
            if not any(batch["sample_weight"].any() for batch in blocks):
                raise SchemaError(
                    f"{data.where}: all rows have weight zero in {data.name('sample_weight')}. "
                    "Give some a weight above zero, or leave sample_weight out."
                )


def refuse_values(data: Data, role: str, start: int, values: Array, bad: Array) -> None:
    """Raise an error for the first bad value of a batch that begins at row `start`, if any."""
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        row = data.first_row + start + place[0]
        name = data.name(role, int(place[1]) if bad.ndim == 2 else None)
        raise SchemaError(
            f"{data.where}: {name} holds {values[place]} in row {row:,}, "
            "which this model cannot take. Leave such rows out with filter, or replace the values."
        )
