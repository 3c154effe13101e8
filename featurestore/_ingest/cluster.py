"""Dask arrays into a new store, with each shard encoded and written by a worker of a cluster.

A task may run twice, or outlive the call, so it never changes what another has done. On an object
store it puts its shard once. On a disk it leaves a file under a name of its own, and the
coordinator moves one file for each shard into place.
"""

import contextlib
import itertools
import os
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
from featurestore._format.schema import ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._ingest.base import Batches, Source, check_equal_counts
from featurestore._read.blocks import align
from featurestore._storage import files
from featurestore._storage.base import explain_failures
from featurestore._storage.local import DRAFT_PREFIX
from featurestore._write.appender import Appender
from featurestore._write.columns import Columns
from featurestore._write.commit import commit
from featurestore._write.options import WriteOptions
from featurestore._write.remote import RemoteCreation, Uploader
from featurestore._write.remote_claim import Claim
from featurestore._write.remote_drafts import Creation, Drafts, write_columns
from featurestore._write.site import Site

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

    def batches(self, start: int, options: WriteOptions) -> Batches:
        return self.whole().batches(start, options)


class SharedDiskCreation:
    """A new local store. Drafts wait in one folder of it, and removing that fences off workers."""

    def __init__(self, site: Site) -> None:
        self.location, self.claim = site.location, Claim.new()
        self._site, self._storage = site, site.snapshot.storage
        self.drafts = Drafts(f"{self._storage.location}/{DRAFT_PREFIX}{self.claim.author:016x}")
        with explain_failures(self.location, "open the store for writing"):
            files.make_folders(self.drafts.location)

    def reserve(self, appenders: Iterable[Appender]) -> None:
        self.claim = self.claim.covering(appenders)

    def deliver(self, key: str, file: str) -> None:
        with explain_failures(self.location, f"write {key}"):
            self._storage.publish(file, key)

    def commit(self, columns: Sequence[ColumnSpec], attrs: Mapping[str, Any]) -> Snapshot:
        snapshot = Snapshot(self._storage, tuple(columns), True, dict(attrs))
        self.dismiss_workers()
        with explain_failures(self.location, "commit"):
            commit(snapshot, columns)
            return self._site.finish(snapshot)

    def dismiss_workers(self) -> None:
        # Renamed first, or a task that is still running could add a file during the removal.
        with contextlib.suppress(OSError):
            files.rename(self.drafts.location, gone := f"{self.drafts.location}-gone")
            files.remove(gone)


class _Written(NamedTuple):
    """A shard that a worker has finished. `file` is where it waits, if it has not been put."""

    column: str
    number: int
    stored_bytes: int
    text_bytes: int
    file: str | None


@dataclass(frozen=True)
class _Job:
    """What a worker needs to write shards of one column: into `folder`, or through `uploader`."""

    column: ColumnSpec
    claim: Claim
    options: WriteOptions
    location: str
    folder: str
    uploader: Uploader | None

    def write(self, rows: Array, number: int) -> _Written:
        key = self.column.values.shard_key(number)
        with explain_failures(self.location, f"write {key}"), contextlib.ExitStack() as stack:
            if self.uploader is None:
                if not os.path.isdir(self.folder):
                    raise StorageError(
                        f"{self.location}: a worker does not see this folder. Write to a disk that "
                        "every worker has under the same path, or to an object store."
                    )
                written, file = self._encode(rows, number, self.folder)
                files.sync_file(file)
                return written._replace(file=file)
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="featurestore-"))
            written, file = self._encode(rows, number, folder)
            self.uploader.put(key, file)
            return written

    def _encode(self, rows: Array, number: int, folder: str) -> tuple[_Written, str]:
        drafts, name, spec = Drafts(folder), self.column.name, self.column.values
        # As if this writer had just finished the shards before this one.
        spec = replace(spec, length=number * spec.shard_rows, authors=((0, self.claim.author),))
        before = Snapshot(drafts, (replace(self.column, values=spec),))
        columns = self.claim.columns(drafts, self.options, self.location).resumed(before, {name: 0})
        # dask runs a task on each core.
        with limit_threads(1):
            after = columns.extended({name: rows}).map(Appender.published).specs[0].values
        if (after.id, after.codec) != (spec.id, spec.codec):
            raise SchemaError(f"{self.location}: the blocks of {name!r} differ in dtype or shape.")
        [(_, file)] = drafts.take()
        return _Written(name, number, after.stored_bytes, after.text_bytes, None), file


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


def write(
    creation: Creation,
    source: Clustered,
    options: WriteOptions,
    read: Callable[[Source], Batches],
) -> Snapshot:
    """Write and commit all of a source. `read` gives the batches of the columns written here."""
    arrays = align({name: _checked(name, array) for name, array in source.arrays.items()})
    count = len(next(iter(arrays.values())))
    others = [name for name in source.names if name not in arrays]
    if source.rest is not None and (length := source.rest.count()) is not None:
        check_equal_counts(dict.fromkeys(arrays, count) | dict.fromkeys(others, length))
    sampled = _sampled(creation, source.client, arrays, _without(options, others))
    columns: dict[str, ColumnSpec] = {}
    if source.rest is None:
        creation.reserve(sampled.appenders)
    else:
        own = _without(options, arrays)
        fresh = creation.claim.columns(creation.drafts, own, creation.location, arrays)
        with contextlib.closing(read(source.rest)) as batches:
            columns = {
                c.name: c for c in write_columns(creation, fresh, batches, sampled.appenders)
            }
        check_equal_counts(dict.fromkeys(arrays, count) | {n: c.rows for n, c in columns.items()})
    jobs = [_job(creation, column, options) for column in sampled.specs]
    columns |= {job.column.name: job.column for job in jobs}
    total = sum(-(-count // job.column.values.shard_rows) for job in jobs)
    with (
        progress_bar("Writing", total, enabled=options.progress, unit="shards") as advance,
        contextlib.closing(_run(source.client, jobs if count else [], arrays)) as results,
    ):
        for shard in results:
            column = columns[shard.column]
            spec = column.values
            if shard.file is not None:
                creation.deliver(spec.shard_key(shard.number), shard.file)
            spec = replace(
                spec,
                length=count,
                authors=((0, creation.claim.author),),
                stored_bytes=spec.stored_bytes + shard.stored_bytes,
                text_bytes=spec.text_bytes + shard.text_bytes,
            )
            columns[shard.column] = replace(column, values=spec)
            advance(1)
    return creation.commit([columns[name] for name in source.names], options.attrs)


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


def _sampled(
    creation: Creation, client: Any, arrays: Mapping[str, Any], options: WriteOptions
) -> Columns:
    """Return columns that have chosen their layouts and codecs from the arrays' first rows."""
    from dask.base import compute

    widest = max(arrays.values(), key=lambda array: array.nbytes)
    most = sum(itertools.islice(filter(None, widest.chunks[0]), _SAMPLE_BLOCKS))
    rows = min(most, max(_SAMPLE_BYTES * len(widest) // max(widest.nbytes, 1), 1))
    (sample,) = compute({n: array[:rows] for n, array in arrays.items()}, scheduler=client)
    with (
        explain_failures(creation.location, "choose the codecs"),
        tempfile.TemporaryDirectory(prefix="featurestore-") as folder,
    ):
        columns = creation.claim.columns(Drafts(folder), options, creation.location)
        return columns.extended(sample).map(Appender.published)


def _job(creation: Creation, column: ColumnSpec, options: WriteOptions) -> _Job:
    empty = replace(column.values, length=0, authors=(), stored_bytes=0, text_bytes=0)
    claim = replace(creation.claim, arrays={column.name: creation.claim.arrays[column.name]})
    own = replace(
        options,
        compression=options.compression_of(column.name),
        precision={column.name: column.precision},
        ragged=frozenset(),
        attrs={},
        storage_options=None,
    )
    uploader = creation.uploader if isinstance(creation, RemoteCreation) else None
    where = creation.location, creation.drafts.location
    return _Job(replace(column, values=empty), claim, own, *where, uploader)


def _run(
    client: Any, jobs: Sequence[_Job], arrays: Mapping[str, Any]
) -> Generator[_Written, None, None]:
    """Yield each shard once, as it is finished. Closing the generator withdraws the tasks."""
    import dask.array as da
    import distributed
    from dask.delayed import delayed

    if not jobs:
        return
    parts = []
    for job in jobs:
        array, spec = arrays[job.column.name], job.column.values
        shards = array.rechunk((spec.shard_rows, *(-1,) * (array.ndim - 1)), method="tasks")
        parts.append(
            shards.map_blocks(
                _write_block,
                delayed(job, traverse=False),
                drop_axis=range(1, array.ndim),
                chunks=((1,) * shards.numblocks[0],),
                meta=np.empty(0, object),
            )
        )
    # One graph, so that what the columns share is computed once.
    futures = set(distributed.futures_of(client.persist(da.concatenate(parts))))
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
