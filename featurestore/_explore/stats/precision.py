"""What rounding a column would save, and what it would cost, projected from a sample."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from featurestore._base.arguments import format_size, resolve_seed
from featurestore._base.progress import progress_bar
from featurestore._base.rows import Array, Ragged, Rows
from featurestore._compute import matrices
from featurestore._compute.moments import Sums
from featurestore._compute.passes import as_matrix
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore._explore.markup import sample_note
from featurestore._format.codecs import Codec, choose_codec
from featurestore._format.precision import (
    NAMED_PRECISIONS,
    KeepBits,
    NotFiniteError,
    Precision,
    round_to,
    stored_dtype,
)
from featurestore._format.schema import ColumnSpec, choose_layout
from featurestore._format.versions import first_codec
from featurestore._plan.budget import report_chunks_bytes, report_sample_bytes
from featurestore._plan.view import View
from featurestore._read.labels import check_labels
from featurestore._read.rows import read, read_lengths
from featurestore._search.exact import Search

_SETTINGS: tuple[Precision, ...] = (None, *NAMED_PRECISIONS, *map(KeepBits, (10, 5, 3, 2, 1)))
_CHUNK_BYTES = 64 << 10
# Sizes come from this many runs of consecutive rows, as a chunk's rows compress together.
_RUNS = 48
_NEIGHBOURS = 10
_QUERIES = 200
_SEARCH_BYTES = 4 << 20
# The sample, a rounded copy, the probe's own copy, and room for the runs and for searching.
_COPIES = 4


def precision_report(
    view: View,
    name: str,
    y: str | None,
    sample: int,
    seed: int | None,
    memory: int,
    *,
    progress: bool,
) -> pd.DataFrame:
    spec = view.spec(name)
    if spec.dtype.kind != "f":
        raise ArgumentTypeError(
            f"{view.location}: precision is for floats, but column {name!r} holds "
            f"{spec.describe()}. Choose a column of floats."
        )
    matrices.require_rows(view, "precision_report")
    if y is not None:
        check_labels(view, y, "the probe")
    seed = resolve_seed(seed)
    drawn, width = matrices.draw(view, sample, seed), spec.values.row_items
    # The probe also holds a Gram matrix and its factors.
    cells = _COPIES * width + (0 if y is None else 2 * min(width, len(drawn)))
    cost = cells * matrices.float_type(spec.dtype).itemsize
    drawn = matrices.affordable(view, name, drawn, cost, memory)
    positions = matrices.within(view, name, drawn, report_sample_bytes(memory))
    rng = np.random.default_rng(seed)
    # In random order, so that any range of the sample is a sample too.
    positions = rng.permutation(positions)
    column = view.select([name])
    settings = [setting for setting in _SETTINGS if _is_worth_trying(setting, spec)]
    records = {}
    with progress_bar("Trying", len(settings), enabled=progress, unit="settings") as advance:
        sizes = _Sizes(column, rng, memory)
        rows = read(column, positions)[name]
        labels = None if y is None else matrices.labels_at(view, y, positions, "the probe")
        quality = _Quality(rows, labels, f"{view.location}: column {y!r}")
        for setting in settings:
            try:
                size, codec = sizes.project(setting)
                record = {
                    "size": size,
                    "on_disk": format_size(size),
                    "ratio": sizes.raw / size,
                    "codec": str(codec),
                    **quality.measure(setting),
                }
            except OverflowError:
                record = {"on_disk": "overflows", "codec": ""}
            except NotFiniteError:
                record = {}
            if record:
                records[str(setting or "lossless")] = record
            advance(1)
    report = pd.DataFrame(list(records.values()), pd.Index(list(records), name="precision"))
    report.columns.name = sample_note(len(positions), len(view))
    return report


def _is_worth_trying(setting: Precision, spec: ColumnSpec) -> bool:
    if setting is None:
        return True
    if setting == "int8":
        # A row of one value would only gain a scale.
        return spec.values.row_items > 1
    # Rounding to more bits than the column has would change nothing.
    bits = setting.bits if isinstance(setting, KeepBits) else 10 if setting == "float16" else 7
    return bool(bits < np.finfo(spec.dtype).nmant)


def _values(rows: Rows) -> Array:
    return rows.values if isinstance(rows, Ragged) else rows


class _Sizes:
    """Runs of consecutive rows from all over a view, encoded as the writer would encode them."""

    def __init__(self, view: View, rng: np.random.Generator, memory: int) -> None:
        (name,) = view.columns
        self._spec = spec = view.spec(name)
        self._items = int(read_lengths(view, name).sum()) if spec.is_ragged else len(view)
        self.raw = self._items * spec.values.row_bytes
        offsets = (snapshot.by_name[name].offsets for snapshot in view.snapshots)
        stored = sum(array.stored_bytes for array in offsets if array is not None)
        self._offsets = stored * len(view) // int(view.bounds[-1])
        row_bytes = view.row_bytes(name)
        # Long enough for a whole chunk even after float64 has become float16.
        length = 1 if row_bytes > _CHUNK_BYTES else 4 * choose_layout(row_bytes, _CHUNK_BYTES)[0]
        slots = -(-len(view) // length)
        count = max(min(_RUNS, slots, report_chunks_bytes(memory) // (length * row_bytes)), 1)
        strata = pairwise(slots * number // count for number in range(count + 1))
        starts = [length * int(rng.integers(low, high)) for low, high in strata]
        positions = [np.arange(start, min(start + length, len(view))) for start in starts]
        self._sample = _values(read(view, np.concatenate(positions))[name])

    def project(self, setting: Precision) -> tuple[int, Codec]:
        """Return the column's size on disk with a setting, and the codec that it would get."""
        array = self._spec.values
        dtype = stored_dtype(array.dtype, setting)
        step, shard_chunks = choose_layout(array.row_items * dtype.itemsize, _CHUNK_BYTES)
        rounded = round_to(self._sample, setting)
        chunks = [rounded[start : start + step] for start in range(0, len(rounded), step)]
        first = first_codec("auto", dtype.name, array.row_shape, setting)
        codec = choose_codec("auto", chunks[:: len(chunks) // 8 + 1], first)
        encoded = sum(len(part) for chunk in chunks for part in codec.encode(chunk))
        # Each shard ends in an index of 16 bytes for each chunk that it has room for.
        indexes = 16 * shard_chunks * max(-(-self._items // (step * shard_chunks)), 1)
        return encoded * self._items // max(len(rounded), 1) + indexes + self._offsets, codec


class _Quality:
    """Compares a sample with its rounded self. Rows that are not finite count for errors only."""

    def __init__(self, rows: Rows, labels: Array | None, where: str) -> None:
        self._rows = rows
        matrix = as_matrix(rows)
        self._usable = matrices.finite_rows(matrix)
        self._neighbours = _neighbours(matrix[self._usable])
        self._labels = None if labels is None else labels[self._usable]
        if self._labels is not None:
            known = self._labels[self._labels == self._labels]
            if len(known) < 8 or len(set(known.tolist())) < 2:
                raise ArgumentError(
                    f"{where}: the probe needs 8 finite rows with at least two different labels. "
                    "Use more rows, or leave out y."
                )

    def measure(self, setting: Precision) -> dict[str, float]:
        exact = as_matrix(_values(self._rows))
        rounded = np.empty(exact.shape, matrices.float_type(exact.dtype))
        worst = wrong = total = 0.0
        for tile, out in zip(matrices.tiles(exact), matrices.tiles(rounded), strict=True):
            out[:] = round_to(tile, setting)
            finite = np.isfinite(tile)
            values = tile[finite].astype(np.float64)
            errors = np.abs(out[finite] - values)
            worst = max(worst, errors.max(initial=0))
            wrong, total = wrong + np.square(errors).sum(), total + np.square(values).sum()
        if isinstance(self._rows, Ragged):
            rounded = as_matrix(replace(self._rows, values=rounded))
        matrix = matrices.keep_rows(rounded, self._usable)
        pairs = zip(self._neighbours, _neighbours(matrix), strict=True)
        shares = [len(before & after) / len(before) for before, after in pairs if before]
        record = {
            "error": math.sqrt(wrong / total) if total else 0.0,
            "max_error": worst,
            "recall": float(np.mean(shares)) if shares else math.nan,
        }
        return record if self._labels is None else record | _probe(matrix, self._labels)


def _neighbours(matrix: Array) -> list[set[int]]:
    """Return the nearest other rows, by cosine, of each of the first rows."""
    if not len(queries := matrix[:_QUERIES]):
        return []
    search = Search(queries, min(_NEIGHBOURS + 1, len(matrix)), "cosine", _SEARCH_BYTES)
    search.add(search.screen(matrix, 0))
    return list(map(set, search.result().without(np.arange(len(queries))).positions.tolist()))


def _probe(matrix: Array, labels: Array) -> dict[str, float]:
    """Fit ridge regression to 3/4 of the rows and score it on the rest. It overwrites `matrix`."""
    from sklearn.linear_model import Ridge

    known = labels == labels
    matrix, labels = matrices.keep_rows(matrix, known), labels[known]
    cut = len(matrix) * 3 // 4
    sums = Sums(matrix.shape[1])
    for tile in matrices.tiles(matrix[:cut]):
        sums.add(tile)
    matrix -= (moments := sums.finish()).mean
    matrix /= np.sqrt(np.where(moments.variance > 0, moments.variance, np.inf))
    # A closed form and a fixed penalty, so that settings differ by their rounding alone.
    model: Any = Ridge(alpha=matrix.shape[1], solver="cholesky", copy_X=False)
    if labels.dtype.kind == "f" and (labels % 1).any():
        return {"r2": model.fit(matrix[:cut], labels[:cut]).score(matrix[cut:], labels[cut:])}
    classes, codes = np.unique(labels[:cut], return_inverse=True)
    targets = np.zeros((cut, len(classes)), matrix.dtype)
    targets[np.arange(cut), codes] = 1
    scores = model.fit(matrix[:cut], targets).predict(matrix[cut:]).reshape(-1, len(classes))
    return {"accuracy": float(np.mean(classes[scores.argmax(1)] == labels[cut:]))}
