"""Dask arrays into a new store, with each shard encoded and written by a worker of a cluster.

A task may run twice, or outlive the call, so it never changes what another has done. On an object
store it puts its shard once. On a disk it leaves a file under a name of its own, and the
coordinator moves one file for each shard into place.
"""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array
from featurestore._base.threads import limit_threads
from featurestore._errors import SchemaError, StorageError
from featurestore._format.history import History
from featurestore._format.schema import ArraySpec, ColumnSpec
from featurestore._read.blocks import align
from featurestore._sources.base import Batches, Source, check_equal_counts
from featurestore._storage.base import explain_failures
from featurestore._storage.outbox import Outbox
from featurestore._write.appender import Appender
from featurestore._write.claim import Claim
from featurestore._write.columns import Columns
from featurestore._write.options import WriteOptions
from featurestore._write.target import Inbox
from featurestore._write.transaction import Transaction

# The codecs are chosen from the first rows, which are computed once more for that.
_SAMPLE_BYTES = 2 << 20
_SAMPLE_BLOCKS = 8


class Clustered(Source):
    """A source whose dask arrays a cluster could write. `rest` has the columns that are not."""

    def __init__(
        self,
        client: Any,
        whole: Callable[[], Source],
        columns: Mapping[str, Any],
        rest: Source | None,
    ) -> None:
        self.client, self.whole, self.rest, self.names = client, whole, rest, list(columns)
        self.arrays = {n: a for n, a in columns.items() if is_instance(a, "dask.array", "Array")}

    def attrs(self) -> Mapping[str, Any]:
        return {} if self.rest is None else self.rest.attrs()

    def provenance(self) -> Mapping[str, Mapping[str, Any]]:
        return {} if self.rest is None else self.rest.provenance()

    def history(self, token: int) -> History | None:
        return None if self.rest is None else self.rest.history(token)

    def batches(self, start: int, options: WriteOptions) -> Batches:
        return self.whole().batches(start, options)


class _Written(NamedTuple):
    """A shard that a worker has finished. `file` is where it waits, if it has not been put."""

    column: str
    number: int
    stored_bytes: int
    text_bytes: int
    file: str | None


@dataclass(frozen=True)
class _Job:
    """What a worker needs to write shards of one column."""

    column: ColumnSpec
    author: int
    options: WriteOptions
    location: str
    inbox: Inbox

    def write(self, rows: Array, number: int) -> _Written:
        with (
            explain_failures(self.location, f"write {self.column.values.shard_key(number)}"),
            self.inbox.workspace() as folder,
        ):
            outbox = Outbox(folder)
            spec = self._encode(rows, number, outbox)
            [(key, file)] = outbox.take()
            waiting = self.inbox.accept(key, file)
        return _Written(spec.name, number, spec.stored_bytes, spec.text_bytes, waiting)

    def _encode(self, rows: Array, number: int, outbox: Outbox) -> ArraySpec:
        fresh = Columns(outbox, self.options, self.location, Claim(self.author), {})
        # dask runs a task on each core.
        with limit_threads(1):
            columns = fresh.at_shard([self.column], number).extended({self.column.name: rows})
            return columns.map(Appender.published).specs[0].values


def _write_block(rows: Any, job: _Job, block_id: tuple[int, ...]) -> Array:
    result = np.empty(1, object)
    result[0] = job.write(rows, block_id[0])
    return result


def _counted(block: Any, column: str, block_info: Any) -> Any:
    """Cutting a block of the wrong length into shards would silently drop or shift rows."""
    start, stop = block_info[0]["array-location"][0]
    if block.shape[0] != stop - start:
        raise SchemaError(
            f"The dask array for {column!r} declares {stop - start:,} rows in the block at row "
            f"{start:,}, but that block has {block.shape[0]:,}. Correct its chunks, or call "
            "compute_chunk_sizes() on it."
        )
    return block


def write(transaction: Transaction, source: Clustered, read: Callable[[Source], Batches]) -> None:
    """Write all of a source to a new store. `read` gives the batches of the caller's columns."""
    target, options, fresh = transaction.target, transaction.options, transaction.columns
    arrays = align({name: _checked(name, array) for name, array in source.arrays.items()})
    count = len(next(iter(arrays.values())))
    others = [name for name in source.names if name not in arrays]
    if source.rest is not None and (length := source.rest.count()) is not None:
        check_equal_counts(dict.fromkeys(arrays, count) | dict.fromkeys(others, length))
    sampled = _sampled(replace(fresh, options=_without(options, others)), source.client, arrays)
    target.collect(sampled.appenders)
    if source.rest is not None:
        transaction.columns = replace(fresh, options=_without(options, arrays), taken=(*arrays,))
        with contextlib.closing(read(source.rest)) as batches:
            transaction.write(batches)
        check_equal_counts(dict.fromkeys(arrays, count) | dict.fromkeys(others, transaction.rows))
    empty = fresh.at_shard(sampled.specs, 0).specs
    columns = transaction.flush().by_name | {column.name: column for column in empty}
    total = sum(-(-count // column.values.shard_rows) for column in empty)
    author, sent = target.claim.author, replace(options, attrs={}, storage_options=None)
    with (
        target.inbox() as inbox,
        progress_bar("Writing", total, enabled=options.progress, unit="shards") as advance,
    ):
        jobs = [_Job(column, author, sent, target.location, inbox) for column in empty if count]
        with contextlib.closing(_run(source.client, jobs, arrays)) as results:
            for shard in results:
                column = columns[shard.column]
                spec = column.values
                if shard.file is not None:
                    with transaction.guard("write a shard"):
                        target.deliver(spec.shard_key(shard.number), shard.file)
                spec = replace(
                    spec,
                    length=count,
                    authors=((0, author),),
                    stored_bytes=spec.stored_bytes + shard.stored_bytes,
                    text_bytes=spec.text_bytes + shard.text_bytes,
                )
                columns[shard.column] = replace(column, values=spec)
                advance(1)
    transaction.state = replace(transaction.state, columns=tuple(columns[n] for n in source.names))


def _checked(name: str, array: Any) -> Any:
    if not array.ndim or np.isnan(array.shape).any():
        return array
    return array.map_blocks(_counted, name, meta=array._meta)


def _without(options: WriteOptions, names: Iterable[str]) -> WriteOptions:
    """Return the options for all columns but these."""
    gone, compression = set(names), options.compression
    if not isinstance(compression, str):
        compression = {name: value for name, value in compression.items() if name not in gone}
    precision = {name: value for name, value in options.precision.items() if name not in gone}
    return replace(
        options, compression=compression, precision=precision, ragged=options.ragged - gone
    )


def _sampled(fresh: Columns, client: Any, arrays: Mapping[str, Any]) -> Columns:
    """Return columns that have chosen their layouts and codecs from the arrays' first rows."""
    from dask.base import compute

    widest = max(arrays.values(), key=lambda array: array.nbytes)
    most = sum(itertools.islice(filter(None, widest.chunks[0]), _SAMPLE_BLOCKS))
    rows = min(most, max(_SAMPLE_BYTES * len(widest) // max(widest.nbytes, 1), 1))
    (sample,) = compute({n: array[:rows] for n, array in arrays.items()}, scheduler=client)
    with (
        explain_failures(fresh.location, "choose the codecs"),
        tempfile.TemporaryDirectory(prefix="featurestore-") as folder,
    ):
        return replace(fresh, storage=Outbox(folder)).extended(sample).map(Appender.published)


def _run(
    client: Any, jobs: Sequence[_Job], arrays: Mapping[str, Any]
) -> Generator[_Written, None, None]:
    """Yield each shard once, as it is finished. Closing the generator withdraws the tasks."""
    import dask.array as da
    import distributed
    from dask.delayed import delayed

    if not jobs:
        return
    results = []
    for job in jobs:
        array, spec = arrays[job.column.name], job.column.values
        shards = array.rechunk((spec.shard_rows, *(-1,) * (array.ndim - 1)), method="tasks")
        results.append(
            shards.map_blocks(
                _write_block,
                delayed(job, traverse=False),
                drop_axis=range(1, array.ndim),
                chunks=((1,) * shards.numblocks[0],),
                meta=np.empty(0, object),
            )
        )
    # One graph, so that what the columns share is computed once.
    futures = set(distributed.futures_of(client.persist(da.concatenate(results))))
    try:
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                (written,) = future.result()
            except distributed.KilledWorker as error:
                raise StorageError(
                    f"{jobs[0].location}: workers kept dying, so no store was made. They usually "
                    f"lack memory: a task holds a shard and its blocks. {error}"
                ) from error
            # Released, so that the task does not run again if the worker that ran it dies.
            futures.remove(future)
            future.release()
            yield written
    finally:
        for future in futures:
            future.release()
