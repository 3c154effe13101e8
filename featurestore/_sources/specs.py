"""`fst.files`, `fst.table` and `fst.folders`: descriptions of data to import."""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from featurestore._base.arguments import names_of
from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._sources import folders as _folders
from featurestore._sources.arrays import Stored
from featurestore._sources.base import Source
from featurestore._sources.file_errors import blaming
from featurestore._sources.file_reader import FileReader
from featurestore._sources.files import Files
from featurestore._sources.formats import TEXT_SUFFIXES, is_zarr
from featurestore._sources.formats.zarr import intact_store
from featurestore._sources.paths import Listing, absolute, expand, is_path
from featurestore._sources.records import Key, Selection
from featurestore._sources.tables import opening, streams
from featurestore._sources.tables.base import DEFAULT_ENCODING, TableOptions
from featurestore._storage.local import PathLike

TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".xls")
# Columns may be called by numbers, as in a DataFrame, or in a table with no header.
_Name: TypeAlias = str | int


class SourceSpec:
    """Data to import or to open in place. The files are looked at afresh each time."""

    def __init__(self, description: str, source: Callable[[], Source]) -> None:
        self._description, self._source = description, source

    def __repr__(self) -> str:
        return f"<{self._description}: pass it to fst.write or fst.open>"


def is_table(path: PathLike) -> bool:
    """Whether a path stands for `fst.table`. A glob of several files stands for `fst.files`."""
    if not (text := os.fspath(path).lower()).endswith(TABLE_SUFFIXES):
        return False
    if os.path.lexists(absolute(path)):
        return True
    return not text.endswith((".txt", ".vec")) and len(expand(path)) == 1


def shorthand(path: PathLike) -> SourceSpec:
    return table(path) if is_table(path) else files(path)


def files(
    paths: PathLike | Iterable[PathLike],
    *,
    key: Key = None,
    stack: bool | None = None,
    label: Literal["stem", "parent"] | None = None,
    concat: bool = False,
    counted: bool | None = None,
    entries: Literal["columns", "rows"] | None = None,
    keep_types: bool = False,
    trust: bool = False,
) -> SourceSpec:
    """Describe files whose rows `fst.write`, `fst.add_columns` or `fst.open` is to read, in turn.

    The formats are `.pt`, `.npy`, `.npz`, HDF5, netCDF, MATLAB, safetensors, Zarr, Parquet, text
    with a vector on each line, and appended pickles. Arrays are streamed within the write's
    `memory`, but for these, which are held whole: a record of a pickle file, a chunk of HDF5 or
    Zarr, a variable of MATLAB before 7.3, and objects that need `trust`. The paths are held too.
    An interrupted import resumes, and a finished one is recognised.

    Parameters
    ----------
    paths
        A path or a glob, or a list of them. A glob's matches are taken in natural order, with
        `part_2` before `part_10`. A list keeps its own order. A folder of Parquet files stands for
        them all, and partitions such as `y=0` give columns.
    key
        What to take from a file that holds several arrays. A name, a path such as `"train/images"`
        or a position in a tuple gives the column `x`. A list of names keeps them, and a dict such
        as `{"x": "images"}` renames them. By default every array becomes a column, and a tuple
        gives `x` and `y`.
    stack
        Each file, or each record in one, is one row and not a batch. False says that each is a
        batch, where `ragged` leaves that in doubt.
    label
        Add the text column `y`, from each file's name without its suffix (`"stem"`) or from its
        folder's name (`"parent"`).
    concat
        A list in a file holds batches. By default it holds rows.
    counted
        Whether a file of pickles starts with a count of its records or rows. By default a leading
        integer is such a count, as is one that a later run appended, and a file that does not match
        them is an error. False checks nothing.
    entries
        With `"rows"`, each entry of an HDF5 file, an `.npz`, a safetensors file or a dict is a row
        of `x`, and its name is the column `id`. `key` then names the group that holds the entries,
        or what to take from each. `"columns"` says that they are columns, where many of one shape
        leave that in doubt.
    keep_types
        Store dates, durations and bytes as such. By default they become text.
    trust
        Allow pickled objects other than arrays and plain containers. Those can run any code.

    Examples
    --------
    >>> import os
    >>> os.mkdir("toys")
    >>> np.save("toys/cat.npy", np.zeros((2, 8)))
    >>> np.save("toys/dog.npy", np.ones((1, 8)))
    >>> fst.write("pets.zarr", fst.files("toys/*.npy", label="stem"))["y"][:].tolist()
    ['cat', 'cat', 'dog']
    >>> np.savez("toy.npz", P69905=np.zeros(8), P68871=np.ones(8))
    >>> fst.write("proteins.zarr", fst.files("toy.npz", entries="rows"))["id"][:].tolist()
    ['P69905', 'P68871']
    """
    patterns: list[Any] = [paths] if is_path(paths) or not isinstance(paths, Iterable) else [*paths]
    if not patterns or not all(map(is_path, patterns)):
        raise ArgumentTypeError(
            f"fst.files takes a path or a glob, or a list of at least one, not {paths!r:.80}."
        )
    if label not in ("stem", "parent", None):
        raise ArgumentError(f"label must be 'stem', 'parent' or None, not {label!r:.80}.")
    if entries not in ("columns", "rows", None):
        raise ArgumentError(f"entries must be 'columns' or 'rows', not {entries!r:.80}.")
    if entries == "rows" and concat:
        raise ArgumentError('With entries="rows" an entry is one row, so concat must be False.')
    _check_flags(stack=stack or False, concat=concat, counted=counted or False)
    _check_flags(keep_types=keep_types, trust=trust)
    reader = FileReader(
        Selection.of(key),
        *(stack, concat, label, counted, trust),
        entries=None if entries is None else entries == "rows",
        keep_types=keep_types,
    )

    def source() -> Source:
        matches = [path for pattern in patterns for path in expand(pattern)]
        are_batches = not (stack or concat or counted or reader.entries)
        if are_batches and len(matches) == 1 and key is None and not label:
            with blaming(matches[0]):
                if is_zarr(matches[0]) and (view := intact_store(matches[0])) is not None:
                    return Stored(view)
        listing, globbed = Listing.of(matches), len(patterns) == 1
        if are_batches and all(map(opening.is_table_file, matches)):
            # With label=, the user has said what the folders stand for, so they are no partitions.
            opener = opening.FileOpener([] if label else patterns, matches)
            return opening.TableFiles(listing, reader, opener, globbed=globbed)
        return Files(listing, reader, globbed=globbed)

    return SourceSpec(f"fst.files({patterns[0]!r}{', ...' * (len(patterns) > 1)})", source)


def table(
    source: Any,
    *,
    files: Mapping[str, _Name] | None = None,
    root: PathLike | None = None,
    columns: _Name | Iterable[_Name] | Mapping[str, _Name] | None = None,
    gather: Mapping[str, str | Iterable[_Name]] | None = None,
    text: _Name | Iterable[_Name] = (),
    optional: _Name | Iterable[_Name] = (),
    key: str | int | None = None,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    quoting: bool | None = None,
    header: bool | None = None,
    footer: bool | None = None,
    encoding: str = DEFAULT_ENCODING,
    keep_types: bool = False,
    trust: bool = False,
) -> SourceSpec:
    """Describe a table for `fst.write`. If its columns name a file for each row, `fst.open` too.

    The table is streamed, and the files are read on several threads, within the write's `memory`.
    Their paths are held in memory. A missing file or an empty cell is an error that names its line.

    In a CSV file a column is numbers only if that loses nothing, so `007` stays text. `NA` is
    a gap among numbers and a label among words, and cells such as `[0.5, 2]` are vectors.

    Parameters
    ----------
    source
        A CSV, TSV or Parquet file or glob; a Parquet folder; a DataFrame; or any Arrow stream.
    files
        For each column to make from files, the table's column that names them, as in
        `{"x": "path"}`. A file holds one row, in any format of `fst.files`.
    root
        The folder that those paths start from. By default it is the table's own, or for a DataFrame
        the working directory.
    columns
        The table's columns to keep, by default all. A dict such as `{"y": "label"}` renames them.
    gather
        For each column to make from a column for each feature, a pattern such as `"f*"` or a list
        of names. A pattern takes them in the table's order, and passes over the columns that
        `files`, `columns` or `text` name.
    text
        Columns to keep as text, although they look like numbers or vectors.
    optional
        Columns that may have empty cells. Those become NaN, or empty text, bytes or lists.
    key, trust
        As in `fst.files`, for the files that the table names.
    keep_types
        As in `fst.files`. A CSV file has only text and numbers.
    separator, decimal
        A CSV file's separator and decimal mark, where the file leaves them in doubt.
    quoting
        Whether quotes enclose cells, or are text like any other. By default they enclose cells,
        and a file that makes that doubtful is an error.
    header
        Whether a text file's first line names the columns, or is a row. With False the columns are
        numbered from 0, unless the file has a vector on each line and no option names a column.
    footer
        Whether to leave out a text file's last row. By default it is kept, and one that is labelled
        as a total is an error.
    encoding
        A CSV file's encoding. The default reads UTF-8, with or without a byte order mark.

    Examples
    --------
    >>> with open("toy.csv", "w") as file:
    ...     print("label,f0,f1", "cat,0.5,1", "dog,2,3", sep="\\n", file=file)
    >>> wide = fst.table("toy.csv", gather={"x": "f*"}, columns={"y": "label"})
    >>> fst.write("wide.zarr", wide)["x"][:].tolist()
    [[0.5, 1.0], [2.0, 3.0]]
    """
    in_memory = is_instance(source, "pandas", "DataFrame") or streams.is_table(source)
    if not is_path(source) and not in_memory:
        raise ArgumentTypeError(
            f"fst.table takes a path, a DataFrame or an Arrow stream, not {source!r:.80}."
        )
    if not isinstance(gather, Mapping | None):
        raise ArgumentTypeError(
            f"gather is a dict by column, as in gather={{'x': {gather!r:.80}}}."
        )
    gathered = {
        name: by if isinstance(by, str) else names_of(by) for name, by in (gather or {}).items()
    }
    if not all(gathered.values()):
        raise ArgumentError("gather needs a pattern, or at least one name, for each column.")
    _check_flags(quoting=quoting or False, header=header or False, footer=footer or False)
    if not isinstance(files, Mapping | None):
        raise ArgumentTypeError(f"files is a dict by column, as in files={{'x': {files!r:.80}}}.")
    if not isinstance(columns, Mapping | None):
        columns = {str(name): name for name in names_of(columns)}
    if columns is not None and not columns and not files and not gather:
        raise ArgumentError("columns is empty and there are no files, so nothing would be read.")
    if decimal not in (".", ",", None):
        raise ArgumentError(f"decimal must be '.' or ',', not {decimal!r:.80}.")
    is_mark = isinstance(separator, str) and len(separator) == 1 and separator not in '"\r\n'
    if separator is not None and not is_mark:
        raise ArgumentError(f"separator must be one character but a quote, not {separator!r:.80}.")
    try:
        codecs.lookup(encoding)
    except (LookupError, TypeError):
        raise ArgumentError(
            f"encoding must be a name such as 'cp1252', not {encoding!r}."
        ) from None
    options = TableOptions(
        files=dict(files or {}),
        columns=None if columns is None else dict(columns),
        gather=gathered,
        text=names_of(text),
        optional=names_of(optional),
        separator=separator,
        decimal=decimal,
        quoting=quoting,
        header=header,
        footer=footer,
        encoding=encoding,
        keep_types=keep_types,
    )
    reader = _one_row_each(key, trust, keep_types)
    return SourceSpec(
        f"fst.table(a {type(source).__name__})" if in_memory else f"fst.table({source!r})",
        lambda: opening.source(source, root, options, reader),
    )


def folders(
    root: PathLike, *, pattern: str | None = None, key: Key = None, trust: bool = False
) -> SourceSpec:
    """Describe, for `fst.write` or `fst.open`, a folder for each class with a file for each row.

    The columns are `x`, `y` (the class's folder) and `id` (the file's path from `root`).
    Files may lie at any depth under their class. Hidden files, and files in `root` itself, are left
    out. They are read on several threads within the write's `memory`, and their paths are held.

    Parameters
    ----------
    pattern
        Which files to read, such as `"*.pt"`, in any letter case. By default, all that have the
        suffix of a format that `fst.files` reads.
    key, trust
        As in `fst.files`.

    Examples
    --------
    >>> import os
    >>> for name in ("cat", "dog"):
    ...     os.makedirs(f"samples/{name}")
    ...     np.save(f"samples/{name}/0.npy", np.zeros(8))
    >>> fst.write("samples.zarr", fst.folders("samples/"))["y"][:].tolist()
    ['cat', 'dog']
    """
    if pattern is not None and not (isinstance(pattern, str) and pattern):
        raise ArgumentTypeError(f"pattern must be text such as '*.pt', not {pattern!r:.80}.")
    reader = _one_row_each(key, trust)
    return SourceSpec(f"fst.folders({root!r})", lambda: _folders.source(root, pattern, reader))


def _one_row_each(key: Key, trust: bool, keep_types: bool = False) -> FileReader:
    _check_flags(trust=trust, keep_types=keep_types)
    return FileReader(
        Selection.of(key), stack=True, trust=trust, single=True, keep_types=keep_types
    )


def _check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        # trust="no" must not mean yes.
        if value not in (True, False):
            raise ArgumentTypeError(f"{name} must be True or False, not {value!r:.80}.")
