"""`fst.files`, `fst.table` and `fst.folders`: descriptions of data to import."""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from featurestore._base.arguments import names_of
from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._ingest import folders as _folders
from featurestore._ingest import tables
from featurestore._ingest.arrays import Stored
from featurestore._ingest.base import Source
from featurestore._ingest.files import Files
from featurestore._ingest.formats import is_zarr
from featurestore._ingest.formats.zarr import intact_store
from featurestore._ingest.paths import Listing, expand, is_path
from featurestore._ingest.problems import blaming
from featurestore._ingest.reading import Reading
from featurestore._ingest.records import Key, Selection
from featurestore._storage.local import PathLike

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xls")


class Recipe:
    """Data to import. The files are looked at afresh each time that it is written."""

    def __init__(self, description: str, source: Callable[[], Source]) -> None:
        self._description, self._source = description, source

    def __repr__(self) -> str:
        return f"<{self._description}: pass it to fst.write>"


def shorthand(path: PathLike) -> Recipe:
    return table(path) if os.fspath(path).lower().endswith(TABLE_SUFFIXES) else files(path)


def files(
    paths: PathLike | Iterable[PathLike],
    *,
    key: Key = None,
    stack: bool = False,
    label: Literal["stem", "parent"] | None = None,
    concat: bool = False,
    counted: bool | None = None,
    trust: bool = False,
) -> Recipe:
    """Describe files whose rows `fst.write` or `fst.add_columns` is to read, end to end.

    The formats are `.pt`, `.npy`, `.npz`, HDF5, safetensors, Zarr, Parquet and appended pickles.
    Arrays are streamed within the write's `memory`, but for these, which are held whole: a record
    of a pickle file, a chunk of HDF5 or Zarr, and objects that need `trust`. The paths are held
    too. An interrupted import resumes, and a finished one is recognised.

    Parameters
    ----------
    paths
        A path or a glob, or a list of them. A glob's matches are taken in natural order, with
        `part_2` before `part_10`. A list keeps its own order.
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
        integer is such a count, and a file that does not match it is an error. False checks
        nothing.
    trust
        Allow pickled objects other than arrays and plain containers. Those can run any code.

    Examples
    --------
    >>> fst.write("all.zarr", {"x": "tensor_*.pt", "y": "target_*.pt"})  # doctest: +SKIP
    >>> fst.write("all.zarr", fst.files("by_class/*.pt", label="stem"))  # doctest: +SKIP
    >>> fst.write("clips.zarr", fst.files("clips.pkl", stack=True), ragged="x")  # doctest: +SKIP
    """
    patterns: list[Any] = [paths] if is_path(paths) or not isinstance(paths, Iterable) else [*paths]
    if not patterns or not all(map(is_path, patterns)):
        raise ArgumentTypeError(
            f"fst.files takes a path or a glob, or a list of at least one, not {paths!r:.80}."
        )
    if label not in ("stem", "parent", None):
        raise ArgumentError(f"label must be 'stem', 'parent' or None, not {label!r:.80}.")
    _check_flags(stack=stack, concat=concat, counted=counted or False, trust=trust)
    reading = Reading(Selection.of(key), stack, concat, label, counted, trust)

    def source() -> Source:
        found = [path for pattern in patterns for path in expand(pattern)]
        if len(found) == 1 and replace(reading, trust=False) == Reading(Selection()):
            with blaming(found[0]):
                if is_zarr(found[0]) and (view := intact_store(found[0])) is not None:
                    return Stored(view)
        return Files(Listing.of(found), reading, globbed=len(patterns) == 1)

    return Recipe(f"fst.files({patterns[0]!r}{', ...' * (len(patterns) > 1)})", source)


def table(
    source: Any,
    *,
    files: Mapping[str, str] | None = None,
    root: PathLike | None = None,
    columns: str | Iterable[str] | Mapping[str, str] | None = None,
    text: str | Iterable[str] = (),
    optional: str | Iterable[str] = (),
    key: str | int | None = None,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8-sig",
    trust: bool = False,
) -> Recipe:
    """Describe a table for `fst.write`, in which columns may name a file for each row.

    The table is streamed, and the files are read on several threads, within the write's `memory`.
    Their paths are held in memory. A missing file or an empty cell is an error that names its line.

    In a CSV file a column is numbers only if all its cells are. So `007` and `NA` stay text.

    Parameters
    ----------
    source
        A CSV, TSV or Parquet file, or a DataFrame.
    files
        For each column to make from files, the table's column that names them, as in
        `{"x": "path"}`. A file holds one row, in any format of `fst.files`.
    root
        The folder that those paths start from. By default it is the table's own, or for a DataFrame
        the working directory.
    columns
        The table's columns to keep, by default all. A dict such as `{"y": "label"}` renames them.
    text
        Columns to keep as text, although they look like numbers.
    optional
        Columns that may have empty cells. Those become `""` in text and NaN in numbers.
    key, trust
        As in `fst.files`, for the files that the table names.
    separator, decimal
        A CSV file's separator and decimal mark, where the file leaves them in doubt.
    encoding
        A CSV file's encoding. The default reads UTF-8, with or without a byte order mark.

    Examples
    --------
    >>> labels = fst.table("labels.csv", files={"x": "path"}, columns={"y": "label"})
    >>> fst.write("all.zarr", labels)  # doctest: +SKIP
    """
    if not is_path(source) and not is_instance(source, "pandas", "DataFrame"):
        raise ArgumentTypeError(f"fst.table takes a path or a DataFrame, not {source!r:.80}.")
    if not isinstance(files, Mapping | None):
        raise ArgumentTypeError(f"files is a dict by column, as in files={{'x': {files!r:.80}}}.")
    if not isinstance(columns, Mapping | None):
        columns = {str(name): name for name in names_of(columns)}
    if columns is not None and not columns and not files:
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
    options = tables.TableOptions(
        dict(files or {}),
        None if columns is None else dict(columns),
        names_of(text),
        names_of(optional),
        separator,
        decimal,
        encoding,
    )
    reading = _one_row_each(key, trust)
    return Recipe(
        f"fst.table({repr(source) if is_path(source) else 'a DataFrame'})",
        lambda: tables.source(source, root, options, reading),
    )


def folders(
    root: PathLike, *, pattern: str | None = None, key: Key = None, trust: bool = False
) -> Recipe:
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
    >>> fst.write("all.zarr", fst.folders("acts/", pattern="*.pt"))  # doctest: +SKIP
    """
    if pattern is not None and not (isinstance(pattern, str) and pattern):
        raise ArgumentTypeError(f"pattern must be text such as '*.pt', not {pattern!r:.80}.")
    reading = _one_row_each(key, trust)
    return Recipe(f"fst.folders({root!r})", lambda: _folders.source(root, pattern, reading))


def _one_row_each(key: Key, trust: bool) -> Reading:
    _check_flags(trust=trust)
    return Reading(Selection.of(key), stack=True, trust=trust, single=True)


def _check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        # trust="no" must not mean yes.
        if value not in (True, False):
            raise ArgumentTypeError(f"{name} must be True or False, not {value!r:.80}.")
