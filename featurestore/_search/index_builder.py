"""Making an index: train on a sample, encode all rows in one pass, and tune on known neighbours."""

import os
import secrets
from contextlib import closing

import numpy as np

from featurestore._base.checksums import crc32c
from featurestore._base.progress import note
from featurestore._base.rows import Array, Indices
from featurestore._compute import matrices
from featurestore._compute.passes import map_matrices, map_rows
from featurestore._errors import ArgumentError, warn
from featurestore._format.schema import index_keys
from featurestore._plan.budget import sample_bytes, sample_read_memory
from featurestore._plan.items import explode
from featurestore._plan.view import View
from featurestore._read.rows import check_fits, read_lengths
from featurestore._search import index
from featurestore._search.exact import search
from featurestore._search.nearest import check_metric
from featurestore._search.projection import Projection, placeable
from featurestore._search.quantizer import (
    NO_LIST,
    VALUES_PER_BYTE,
    Codes,
    Quantizer,
    code_bytes,
    list_count,
    rotated,
)
from featurestore._storage import files
from featurestore._storage.local import LocalBlob
from featurestore._write.transaction import Change

_AXES_ROWS = 8192
_ROWS_PER_LIST = 48
_TUNING_QUERIES = 256
# The share of the true ten that the scanned lists must hold, and then the candidates of those.
_SCANNED_SHARE, _RESCORED_SHARE = 0.98, 0.99
_CANDIDATES = (32, 2048)


def build(change: Change, name: str, metric: str, *, items: bool) -> None:
    memory, progress = change.options.memory, change.options.progress
    check_metric(metric)
    view = View.of(change.state).select([name])
    spec = matrices.numeric_spec(view, name, "build_index")
    view = explode(view, (name,), read_lengths).select([name]) if items else view
    matrices.require_rows(view, "build_index")
    size = code_bytes(spec.values.row_items, spec.values.row_bytes)
    check_fits(view, 3 * (size + 10) * len(view))
    quantizer = _train(view, name, metric, size, memory, progress)
    queries, truth = _known_neighbors(view, name, metric, memory, progress)

    arrays = index.indexed_arrays(view.snapshots[0], name)
    storage, key = change.state.storage, index_keys(arrays[-1].name)[metric]
    with change.guard("write the index"):
        file = storage.temporary_file(key, secrets.token_hex(8))
        files.write_at(file, 0, [head := index.head(quantizer)])
        end, crc = len(head), crc32c(head)
        label = "Indexing" if progress else None
        batches = map_matrices(view, name, lambda rows, _: quantizer.encode(rows), memory, label)
        with closing(batches):
            for records in batches:
                files.write_at(file, end, [data := records.tobytes()])
                end, crc = end + len(data), crc32c(data, crc)
        with closing(LocalBlob(file)) as blob:
            written = index.read_records(blob.read, len(head), len(view), quantizer.record)
            codes = Codes(quantizer, written)
        effort = _tune(codes, queries, truth)
        files.write_at(file, end, [index.tail(quantizer, arrays, effort, crc)], final=True)
        storage.publish(file, key)
    if (recall := effort.recall) < index.LEAST_RECALL:
        warn(
            f"{view.location}: the index of {name!r} finds only {recall:.0%} of the ten nearest to "
            "a sample of the rows, whose differences are too fine for its codes. So audit will not "
            "use it. If the rows differ widely in length, metric='cosine' may do better."
        )
    elif (truth >= 0).any():
        note(f"the index finds {recall:.1%} of the ten nearest to a sample of the rows")


def drop(change: Change, name: str) -> None:
    arrays, location = View.of(change.state).spec(name).arrays, change.state.location
    paths = [f"{location}/{key}" for a in arrays for key in index_keys(a.name).values()]
    with change.guard("remove the index"):
        for path in filter(os.path.lexists, paths):
            files.remove(path)


def _train(view: View, name: str, metric: str, size: int, memory: int, progress: bool) -> Quantizer:
    drawn, sample = matrices.sample_matrix(view, name, _AXES_ROWS, 0, memory, progress=progress)
    sample = matrices.keep_rows(sample, usable := placeable(sample, metric))
    if not len(sample):
        raise ArgumentError(
            f"{view.location}: every sampled row of {name!r} is empty, is all zeros, or holds NaN "
            "or infinity, so there is nothing to index."
        )
    projection = rotated(Projection.fit(sample, metric, size * VALUES_PER_BYTE), size)
    del sample
    lists, values = list_count(len(view)), projection.matrix.shape[1]
    wanted = min(max(_ROWS_PER_LIST * lists, _AXES_ROWS), sample_bytes(memory) // (4 * values))
    # A row that is known to be placeable keeps this sample from being empty.
    drawn = np.union1d(drawn[usable][:1], matrices.draw(view, wanted + 1, 1))

    def project(rows: Array) -> Array:
        return projection(rows[placeable(rows, metric)])

    reading, label = sample_read_memory(memory), "Training" if progress else None
    projected = map_rows(view.take(drawn), name, project, reading, label)
    return Quantizer.train(projection, projected, min(lists, len(projected) // 8 + 1))


def _known_neighbors(
    view: View, name: str, metric: str, memory: int, progress: bool
) -> tuple[Array, Indices]:
    """Return some rows, and the ten nearest to each apart from itself. -1 stands for a tie."""
    positions, queries = matrices.sample_matrix(
        view, name, _TUNING_QUERIES, 2, sample_bytes(memory), progress=False
    )
    usable = placeable(queries, metric)
    positions, queries = positions[usable], queries[usable]
    label, k = "Tuning" if progress else None, min(12, len(view))
    nearest, distances = search(view, name, queries, k, metric, sample_bytes(memory), label=label)
    # Rows that tie with the first one left out could be swapped for it at no loss.
    counts = (distances < distances[:, -1:]) & (nearest != positions[:, None])
    return queries, np.where(counts, nearest, -1)


def _tune(codes: Codes, queries: Array, truth: Indices) -> index.Effort:
    """Find the least scanning and rescoring that keep nearly all true neighbours."""
    rows, (least, most) = len(codes.lists), _CANDIDATES
    counted = (truth >= 0) & (codes.lists[truth] != NO_LIST)
    if not counted.any():
        return index.Effort(rows, min(least, rows), 1.0)
    which, neighbors = counted.nonzero()[0], truth[counted]
    order = codes.ranked_lists(codes.quantizer.projection.of_queries(queries))[0]
    before = np.empty_like(order)
    np.put_along_axis(before, order, codes.sizes[order].cumsum(1) - codes.sizes[order], 1)
    scanned = int(np.quantile(before[which, codes.lists[neighbors]], _SCANNED_SHARE)) + 1
    scanned = min(max(scanned, most), rows)
    proposed = codes.candidates(queries, most, scanned, codes.sizes, None)
    matches = proposed[which] == neighbors[:, None]
    ranks = matches.argmax(1)[matches.any(1)]
    candidates = min(
        max(int(np.quantile(ranks, _RESCORED_SHARE)) + 1 if len(ranks) else most, least), rows
    )
    return index.Effort(scanned, candidates, float((ranks < candidates).sum() / len(neighbors)))
