"""Rows and counts as pandas objects."""

from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pandas as pd

from featurestore._base.arguments import DEFAULT_MEMORY, format_size, parse_size
from featurestore._base.memory import machine_memory
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Ragged, Rows
from featurestore._compute.batches import collect
from featurestore._errors import TooLargeError
from featurestore._explore.markup import escaped
from featurestore._plan.view import View
from featurestore._read.labels import count_values
from featurestore._read.rows import read, read_lengths
from featurestore._read.scan import scan_values

# What an array costs as a cell of a frame, beyond its values.
_CELL_BYTES = 136


class _Head(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that shows arrays briefly and text as typed. What comes of it is a plain one."""

    def _brief(self) -> pd.DataFrame:
        return pd.DataFrame(self).map(preview).rename(columns=escaped)

    def __repr__(self) -> str:
        return repr(self._brief())

    def _repr_html_(self) -> Any:
        return _without_formulas(self._brief()._repr_html_())

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved frame must open without this package.
        return pd.DataFrame, (pd.DataFrame(self),)


class _AsTyped:
    """Shows text as it is, where pandas would pass on control codes and formulas."""

    def __repr__(self) -> str:
        return escaped(super().__repr__(), keep="\n")

    @property
    def _constructor(self) -> type:
        return type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        plain = type(self).__bases__[1]
        return plain, (plain(self),)


class _Series(_AsTyped, pd.Series):  # type: ignore[misc]
    @property
    def _constructor_expanddim(self) -> type:
        return _Frame


class _Frame(_AsTyped, pd.DataFrame):  # type: ignore[misc]
    _constructor_sliced = _Series

    def _repr_html_(self) -> Any:
        return _without_formulas(super()._repr_html_())


def _without_formulas(html: str | None) -> str | None:
    """A notebook takes the text between two dollar signs for a formula."""
    return (
        html and f'<div class="tex2jax_ignore mathjax_ignore">{escaped(html, keep=chr(10))}</div>'
    )


def as_typed(table: Any, texts: Iterable[object]) -> Any:
    """Return a Series or DataFrame that is safe to show. It stays plain if these `texts` allow."""
    strings = (text for text in texts if isinstance(text, str))
    if any("$" in text or "\\" in text or escaped(text) != text for text in strings):
        return _Series(table) if isinstance(table, pd.Series) else _Frame(table)
    return table


def as_text(value: bytes) -> str | None:
    """Return bytes as the text that they are, or None if they are not text."""
    with suppress(UnicodeDecodeError):
        text = value.decode()
        return text if escaped(text, keep="\t\r\n") == text else None
    return None


def preview(value: Any) -> Any:
    """Return a cell as it is best shown: an array by its shape and first numbers, text whole."""
    if isinstance(value, bytes):
        if (text := as_text(value)) is not None:
            return f"b{text!r}"
        return repr(value) if len(value) <= 32 else f"{value[:8]!r}… ({format_size(len(value))})"
    if not isinstance(value, np.ndarray):
        return escaped(value) if isinstance(value, str) else value
    count = value.size if value.size and isinstance(value.flat[0], str) else 4
    # As Python objects, times of the finer units are plain integers.
    items = value.flat[:count].astype(str) if value.dtype.kind in "mM" else value.flat[:count]
    first = (f"{v:.3g}" if isinstance(v, float) else str(preview(v)) for v in items.tolist())
    return f"{value.shape} [{', '.join(first)}{', …' * (value.size > count)}]"


def head(view: View, count: int) -> pd.DataFrame:
    return _Head(to_pandas(view.take(slice(count)), None, progress=False))


def to_pandas(view: View, memory: int | None, *, progress: bool) -> pd.DataFrame:
    """Return all rows, unless they take more than `memory`, or else half of the machine's."""
    limit = machine_memory() / 2 if memory is None else memory
    specs = [view.spec(name) for name in view.columns]
    size = len(view) * _CELL_BYTES * sum(bool(spec.row_shape) for spec in specs)
    size += len(view) * sum(view.row_bytes(spec.name) for spec in specs if not spec.is_ragged)
    for spec in specs:
        if spec.is_ragged and size <= limit:
            size += int(read_lengths(view, spec.name).sum()) * spec.values.row_bytes
    if size > limit:
        whose = "half of this machine's memory" if memory is None else "from memory="
        raise TooLargeError(
            f"{view.location}: a DataFrame of these {len(view):,} rows would take "
            f"{format_size(size)}, over the limit of {format_size(limit)} ({whose}). Narrow the "
            "store with select, take or filter, stream it with batches, or pass a larger memory=."
        )
    with progress_bar("Reading", len(specs), enabled=progress, unit="columns") as advance:
        columns = {}
        for name in view.columns:
            columns[name] = _cells(_read_all(view.select([name])))
            advance(1)
    return pd.DataFrame(columns, index=pd.RangeIndex(len(view)), copy=False)


def _read_all(view: View) -> Rows:
    (name,) = view.columns
    if view.spec(name).row_shape or not len(view):
        return read(view, np.arange(len(view)))[name]
    # Read at once, a column of single values would need several times its size in row numbers.
    with closing(scan_values(view, name, parse_size(DEFAULT_MEMORY))) as blocks:
        return collect(blocks, len(view))


def _cells(rows: Rows) -> Array:
    if isinstance(rows, Ragged):
        parts = (rows.values[start:stop] for start, stop in pairwise(rows.bounds.tolist()))
        return np.fromiter(parts, object, len(rows))
    return _for_pandas(rows) if rows.ndim == 1 else np.fromiter(rows, object, len(rows))


def _for_pandas(values: Array) -> Array:
    """pandas takes no unit with a factor, such as 15 minutes."""
    if values.dtype.kind not in "mM":
        return values
    return values.astype(f"{values.dtype.kind}8[{np.datetime_data(values.dtype)[0]}]", copy=False)


def value_counts(view: View, name: str, memory: int, *, progress: bool) -> pd.Series:
    """Count a column's values: the commonest first, and equal counts in order of value."""
    values, counts = count_values(view, name, memory, label="Counting" if progress else None)
    order = np.argsort(-counts, kind="stable")
    table = pd.Series(counts[order], label_index(values[order], name), name="count")
    return as_typed(table, chain([name], values if values.dtype == object else ()))


def label_index(values: Array, name: str) -> pd.Index:
    if values.dtype == np.float16:  # pandas has no such index.
        values = values.astype(np.float32)
    return pd.Index(_for_pandas(values), name=name)
