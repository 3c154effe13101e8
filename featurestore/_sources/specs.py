"""`fst.files`, `fst.table` and `fst.folders`: descriptions of data to import."""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from featurestore._base.arguments import names_of
from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._sources import folders as _folders
from featurestore._sources import streams, tables
from featurestore._sources.arrays import Stored
from featurestore._sources.base import Source
from featurestore._sources.files import Files
from featurestore._sources.formats import TEXT_SUFFIXES, is_zarr
from featurestore._sources.formats.text import DEFAULT_ENCODING
from featurestore._sources.formats.zarr import intact_store
from featurestore._sources.paths import Listing, absolute, expand, is_path
from featurestore._sources.problems import blaming
from featurestore._sources.reading import Reading
from featurestore._sources.records import Key, Selection
from featurestore._sources.tables.base import TableOptions
from featurestore._storage.local import PathLike

TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".xls")
# Columns may be called by numbers, as in a DataFrame, or in a table with no header.
_Name: TypeAlias = str | int


class SourceSpec:
    """Data to import. The files are looked at afresh each time that it is written."""

    def __init__(self, description: str, source: Callable[[], Source]) -> None:
        self._description, self._source = description, source

    def __repr__(self) -> str:
        return f"<{self._description}: pass it to fst.write>"


def is_table(path: PathLike) -> bool:
    """Several files of text can only be vectors, as tables of text are imported one at a time."""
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
    stack: bool = False,
    label: Literal["stem", "parent"] | None = None,
    concat: bool = False,
    counted: bool | None = None,
    entries: Literal["columns", "rows"] = "columns",
    keep_types: bool = False,
    trust: bool = False,
) -> SourceSpec:
    """Describe files whose rows `fst.write` or `fst.add_columns` is to read, end to end.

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
        Each file, or each record in one, is one row and not a batch.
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
        or what to take from each.
    keep_types
        Store dates, durations and bytes as such, which needs format 2. By default they become text.
    trust
        Allow pickled objects other than arrays and plain containers. Those can run any code.

    Examples
    --------
    >>> np.save("cat.npy", np.zeros((2, 8)))
    >>> np.save("dog.npy", np.ones((1, 8)))
    >>> fst.write("pets.zarr", fst.files("*.npy", label="stem"))["y"][:].tolist()
    ['cat', 'cat', 'dog']
    >>> np.savez("proteins.npz", P69905=np.zeros(8), P68871=np.ones(8))
    >>> fst.write("proteins.zarr", fst.files("proteins.npz", entries="rows"))["id"][:].tolist()
    ['P69905', 'P68871']
    """
    patterns: list[Any] = [paths] if is_path(paths) or not isinstance(paths, Iterable) else [*paths]
    if not patterns or not all(map(is_path, patterns)):
        raise ArgumentTypeError(
            f"fst.files takes a path or a glob, or a list of at least one, not {paths!r:.80}."
        )
    if label not in ("stem", "parent", None):
        raise ArgumentError(f"label must be 'stem', 'parent' or None, not {label!r:.80}.")
    if entries not in ("columns", "rows"):
        raise ArgumentError(f"entries must be 'columns' or 'rows', not {entries!r:.80}.")
    if entries == "rows" and concat:
        raise ArgumentError('With entries="rows" an entry is one row, so concat must be False.')
    _check_flags(stack=stack, concat=concat, counted=counted or False)
    _check_flags(keep_types=keep_types, trust=trust)
    reading = Reading(
        Selection.of(key),
        *(stack, concat, label, counted, trust),
        entries=entries == "rows",
        keep_types=keep_types,
    )

    def source() -> Source:
        found = [path for pattern in patterns for path in expand(pattern)]
        if len(found) == 1 and replace(reading, trust=False, keep_types=False) == Reading(
            Selection()
        ):
            with blaming(found[0]):
                if is_zarr(found[0]) and (view := intact_store(found[0])) is not None:
                    return Stored(view)
        listing = Listing.of(found)
        return Files(listing, reading, globbed=len(patterns) == 1)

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
    encoding: str = DEFAULT_ENCODING,
    keep_types: bool = False,
    trust: bool = False,
) -> SourceSpec:
    """Describe a table for `fst.write`, in which columns may name a file for each row.

    The table is streamed, and the files are read on several threads, within the write's `memory`.
    Their paths are held in memory. A missing file or an empty cell is an error that names its line.

    In a CSV file a column is numbers only if all its cells are. So `007` and `NA` stay text.

    Parameters
    ----------
    source
        A CSV or TSV file; a Parquet file, folder or glob; a DataFrame; or any Arrow stream.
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
        of names. They are taken in the table's order. A pattern passes over the columns that
        `files`, `columns` or `text` name.
    text
        Columns to keep as text, although they look like numbers.
    optional
        Columns that may have empty cells. Those become `""` in text and NaN in numbers.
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
    encoding
        A CSV file's encoding. The default reads UTF-8, with or without a byte order mark.

    Examples
    --------
    >>> with open("wide.csv", "w") as file:
    ...     print("label,f0,f1", "cat,0.5,1", "dog,2,3", sep="\\n", file=file)
    >>> wide = fst.table("wide.csv", gather={"x": "f*"}, columns={"y": "label"})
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
        name: own if isinstance(own, str) else names_of(own) for name, own in (gather or {}).items()
    }
    if not all(gathered.values()):
        raise ArgumentError("gather needs a pattern, or at least one name, for each column.")
    _check_flags(quoting=quoting or False, header=header or False, keep_types=keep_types)
    if not isinstance(files, Mapping | None):
        raise ArgumentTypeError(f"files is a dict by column, as in files={{'x': {files!r:.80}}}.")
    if not isinstance(columns, Mapping | None):
        columns = {str(name): name for name in names_of(columns)}
    if columns is not None and not columns and not files and not gather:
        raise ArgumentError("columns is empty and there are no files, so nothing would be read.")
    if decimal not in (".", ",", None):
        raise ArgumentError(f"decimal must be '.' or ',', not {decimal!r:.80}.")
    if separator is not None and not (isinstance(separator, str) and len(separator) == 1):
        raise ArgumentError(f"separator must be one character, not {separator!r:.80}.")
    try:
        codecs.lookup(encoding)
    except (LookupError, TypeError):
        raise ArgumentError(
            f"encoding must be a name such as 'cp1252', not {encoding!r}."
        ) from None
    options = TableOptions(
        dict(files or {}),
        None if columns is None else dict(columns),
        names_of(text),
        names_of(optional),
        separator,
        decimal,
        encoding,
        gathered,
        quoting,
        header,
        keep_types,
    )
    reading = replace(_one_row_each(key, trust), keep_types=keep_types)
    return SourceSpec(
        f"fst.table(a {type(source).__name__})" if in_memory else f"fst.table({source!r})",
        lambda: tables.source(source, root, options, reading),
    )


def folders(
    root: PathLike, *, pattern: str | None = None, key: Key = None, trust: bool = False
) -> SourceSpec:
    """Describe, for `fst.write`, a folder for each class with a file for each row.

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
    reading = _one_row_each(key, trust)
    return SourceSpec(f"fst.folders({root!r})", lambda: _folders.source(root, pattern, reading))


def _one_row_each(key: Key, trust: bool) -> Reading:
    _check_flags(trust=trust)
    return Reading(Selection.of(key), stack=True, trust=trust, single=True)


def _check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        # trust="no" must not mean yes.
        if value not in (True, False):
            raise ArgumentTypeError(f"{name} must be True or False, not {value!r:.80}.")
