"""The functions that open, write and copy stores."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from featurestore._base.arguments import DEFAULT_MEMORY, Size, names_of, whole_number
from featurestore._base.optional import is_instance
from featurestore._base.progress import one_bar
from featurestore._column import Column
from featurestore._errors import ArgumentError, ArgumentTypeError, PlainFilesError
from featurestore._export.files import warn_if_named_like_a_file
from featurestore._format.snapshot import Snapshot
from featurestore._plan import view as views
from featurestore._plan.view import View
from featurestore._read.alignment import require_same_order
from featurestore._read.blocks import active_client
from featurestore._read.globs import open_view
from featurestore._read.opening import open_snapshot
from featurestore._read.tags import open_tag
from featurestore._sources import cluster, ingest
from featurestore._sources.base import Source
from featurestore._sources.in_place.opening import open_in_place
from featurestore._sources.resolve import resolve, with_coordinates
from featurestore._sources.shuffle import Shuffled
from featurestore._sources.specs import SourceSpec
from featurestore._storage.base import is_url, refuse_url
from featurestore._storage.cache import DiskCache
from featurestore._storage.local import PathLike
from featurestore._store import Store, view_of
from featurestore._write.copy import copy as copy_store
from featurestore._write.options import CompressionOption, Mode, PrecisionOption, WriteOptions
from featurestore._writer import Writer


def open(
    path: PathLike | Iterable[PathLike] | Mapping[str, Any] | SourceSpec,
    *,
    ragged: str | Iterable[str] | None = None,
    tag: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathLike | None = None,
    cache_size: Size | None = None,
) -> Store:
    """Open a store, or files where they lie. Only metadata is read, and nothing is written.

    The result is a snapshot of the rows committed so far. Open the store again to see later ones.

    Parameters
    ----------
    path
        A local folder, or an fsspec URL such as `"s3://bucket/acts.zarr"`. The last three options
        matter only for a URL. Reading from one takes up to 32 MB a process for indices and labels.
        A glob opens its matches as one Store, in natural order, unless a path of that very name
        exists. So does a list, in its own order. Unfinished parts and conflicting attrs get a
        warning.

        Or files, named as for `fst.write`: `.npy`, `.pt`, safetensors, uncompressed `.npz`, HDF5 or
        Zarr. They give the columns, values and splits that it would store, with no checksums, and
        cannot be changed. Up to 512 MB of other columns, such as a table's, are held in memory. A
        file that changes later is a `StaleStoreError`.
    ragged
        For files, as in `fst.write`. A matrix for each file or entry needs no mention.
    tag
        Open the store as it was when `fst.tag` gave it this name.
    storage_options
        Keywords for the fsspec file system, such as credentials. Secrets appear in no message and
        no pickle. Child processes and dask workers get them separately.
    cache_dir
        A local folder that keeps what is read. Processes and stores may share it, and what it
        holds never goes stale.
    cache_size
        The most that `cache_dir` holds, by default 10 GB. The data least recently used goes first.

    Examples
    --------
    >>> store = fst.open("acts.zarr")
    >>> np.save("toy.npy", np.ones((100, 64)))
    >>> fst.open("toy.npy")["x"].shape
    (100, 64)
    """
    cache = functools.cache(lambda: DiskCache.at(cache_dir, cache_size))

    def opener(one: PathLike) -> Snapshot:
        access = storage_options, cache() if is_url(one) else None
        return open_snapshot(one, *access) if tag is None else open_tag(one, tag, *access)

    if not isinstance(path, Mapping | SourceSpec):
        path = list(path) if isinstance(path, Iterator) else path
        try:
            view = open_view(path, opener, storage_options)
        except PlainFilesError:
            if tag is not None:
                raise
        else:
            return Store(_with_ragged(view, ragged))
        path = path if isinstance(path, str | os.PathLike) else list(path)
    elif tag is not None:
        raise ArgumentError("Files have no tags. Leave out tag=, or pass a store's path.")
    options = WriteOptions.check(ragged=ragged, progress=False)
    return Store(_with_ragged(open_in_place(path, as_source(path), options), options.ragged))


def _with_ragged(view: View, ragged: str | Iterable[str] | None) -> View:
    for name in () if ragged is None else names_of(ragged):
        if not view.spec(name, "ragged").is_ragged:
            raise ArgumentError(
                f"{view.location}: column {name!r} is stored with rows of one shape. Leave it out "
                "of ragged."
            )
    return view


def writer(
    path: PathLike,
    *,
    mode: Mode = "x",
    compression: CompressionOption = "auto",
    precision: PrecisionOption = None,
    chunk_size: Size | None = None,
    ragged: str | Iterable[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
    lock: bool = True,
) -> Writer:
    """Open a store to append batches to.

    Leaving the `with` block on an exception or Ctrl-C commits the finished appends and leaves
    `store.complete` false.

    Parameters
    ----------
    mode
        `"x"` creates. `"a"` appends, or creates. `"w"` replaces a feature store, and keeps the old
        one until the new one closes cleanly.
    compression, precision, chunk_size, ragged, attrs, storage_options, memory, progress, lock
        As in `fst.write`, which alone takes a URL.

    Examples
    --------
    >>> images, model = np.ones((1000, 64)), np.tanh
    >>> with fst.writer("new.zarr", mode="a") as w:
    ...     for start in range(w.committed_rows, len(images), 256):
    ...         w.append(x=model(images[start : start + 256]))
    """
    refuse_url(path, "fst.writer")
    warn_if_named_like_a_file(path)
    options = WriteOptions.check(
        mode=mode,
        compression=compression,
        precision=precision,
        chunk_size=chunk_size,
        ragged=ragged,
        attrs=attrs,
        storage_options=storage_options,
        memory=memory,
        progress=progress,
        lock=lock,
    )
    return Writer(path, options)


@one_bar
def write(
    path: PathLike,
    data: Any,
    *,
    shuffle: bool = False,
    seed: int | None = None,
    mode: Mode = "x",
    compression: CompressionOption = "auto",
    precision: PrecisionOption = None,
    chunk_size: Size | None = None,
    ragged: str | Iterable[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
    lock: bool = True,
) -> Store:
    """Write data to a store, within `memory`, and return the store.

    A write from memory, from dask or from another store is all or nothing. It encodes the rows
    anew: to upload or download a whole store as it is, use `fst.copy`. Columns that exist
    keep their compression, chunk size, precision and raggedness.

    Parameters
    ----------
    path
        A local folder, or the fsspec URL of an empty prefix. A URL takes only `mode="x"`, and its
        shards pass through temporary files.
    data
        A dict of columns (arrays, tensors, lists, pandas, dask arrays or Columns), a DataFrame, a
        Store or a view, an iterator of dicts, a dataset, or files: a path, a glob, `fst.files`,
        `fst.table` or `fst.folders`. If a `distributed` client is active, its workers encode and
        write the dask arrays of a new store.
    shuffle, seed
        Write the rows in a uniformly random order, which depends only on the seed and the number
        of rows. Data that does not fit `memory` goes through a temporary store: beside `path`, or
        in the temporary folder for a URL.
    mode
        `"x"` creates. `"a"` appends, or creates. `"w"` replaces a feature store, and keeps the old
        one until the new one closes cleanly.
    compression
        `"auto"` chooses from the first rows. Otherwise `"fast"` (LZ4), `"small"` (zstd),
        `"packed"` (for rows that are mostly zeros) or `"none"`. One value, or a dict by column.
    precision
        By column: `"float16"`, `"bfloat16"`, `"int8"` (with a scale for each row) or
        `fst.KeepBits(n)`. Other columns are lossless. A finite value that would overflow is an
        error. Other tools read packed and int8 columns only where featurestore is installed.
    chunk_size
        The raw bytes in a chunk, which is the least that a read decodes. The default is 64 KB, but
        4 KB for long ragged rows of wide items, for `draw`.
    ragged
        Columns whose rows differ in their first axis. A batch of them is a list of arrays.
    attrs
        JSON values to keep with the store. When appending, they update the old ones.
    storage_options
        For a URL, as in `fst.open`.
    memory
        The budget for buffers, and for whatever is being read.
    progress
        Show a bar in a terminal or notebook.
    lock
        False skips the lock that keeps a second writer out, for file systems that have no locks.

    Examples
    --------
    >>> data = {"x": np.ones((100, 64)), "y": np.arange(100)}
    >>> fst.write("half.zarr", data, precision={"x": "float16"})["x"].dtype
    dtype('float16')
    """
    checked = WriteOptions.check(
        mode=mode,
        compression=compression,
        precision=precision,
        chunk_size=chunk_size,
        ragged=ragged,
        attrs=attrs,
        storage_options=storage_options,
        memory=memory,
        progress=progress,
        lock=lock,
    )
    warn_if_named_like_a_file(path)
    if shuffle:
        seed = None if seed is None else whole_number(seed, "seed")
        source: Source = Shuffled(as_source(data), seed, path)
    else:
        source = _clustered(data, checked) or as_source(data)
    return Store(View.of(ingest.ingest(path, source, checked)))


@one_bar
def copy(
    source: PathLike,
    destination: PathLike,
    storage_options: Mapping[str, Any] | None = None,
    *,
    tag: str | None = None,
    memory: Size = DEFAULT_MEMORY,
    progress: bool = True,
    lock: bool = True,
) -> Store:
    """Copy, upload or download a store as it is stored, and return the copy.

    It keeps codecs, precision, attrs, provenance, row ids, tags and search indexes, and checks each
    chunk's checksum. Files of your own in the store's folder stay behind. The copy appears whole or
    not at all, and running the call again continues it. It holds the rows that were committed when
    the call began, so a writer may go on appending to the source.

    Parameters
    ----------
    source, destination
        Local folders or fsspec URLs. The destination must be new or empty, or hold this very copy.
    storage_options
        Keywords for the fsspec file system of each side that is a URL.
    tag
        Copy only the store as it was at this tag.
    memory, progress, lock
        As in `fst.write`.

    Examples
    --------
    >>> fst.copy("acts.zarr", "backup.zarr").columns
    ('x', 'y', 'id')
    """
    if isinstance(source, Store) or isinstance(destination, Store):
        raise ArgumentTypeError(
            "copy takes paths or URLs, as in fst.copy(source, destination). To store the rows of a "
            "Store or a view, call fst.write(path, store)."
        )
    checked = WriteOptions.check(
        storage_options=storage_options, memory=memory, progress=progress, lock=lock
    )
    warn_if_named_like_a_file(destination)
    return Store(View.of(copy_store(source, destination, tag, checked)))


def concat(stores: Iterable[Store]) -> Store:
    """Return a view of stores or views end to end. Columns, dtypes and shapes must agree."""
    if isinstance(stores, Store) or not isinstance(stores, Iterable):
        raise ArgumentTypeError("concat takes a list of stores, as in fst.concat([a, b]).")
    return Store(views.concat([view_of(store, "Each item for concat") for store in stores]))


def _clustered(data: Any, options: WriteOptions) -> Source | None:
    """Return a source for the workers of a cluster, if there is one and it has work to do."""
    columns = data if isinstance(data, Mapping) else {"x": data}
    rest = {
        n: value for n, value in columns.items() if not is_instance(value, "dask.array", "Array")
    }
    lazy = columns.keys() - rest.keys()
    # Where a ragged column's shards begin depends on all the rows before them.
    if not lazy or lazy & options.ragged or (client := active_client()) is None:
        return None
    return cluster.Clustered(
        client, lambda: as_source(data), columns, as_source(rest) if rest else None
    )


def as_source(data: Any) -> Source:
    def unwrap(value: Any) -> Any:
        return value._view if isinstance(value, Store | Column) else value

    if isinstance(data, Mapping):
        require_same_order(data)
        return resolve({name: unwrap(value) for name, value in with_coordinates(data).items()})
    return resolve(unwrap(data))
