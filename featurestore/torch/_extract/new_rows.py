"""Storing an extraction as the rows of a store."""

import contextlib
from dataclasses import replace
from typing import Any

from featurestore._errors import FeatureStoreError, StoreExistsError
from featurestore._format.snapshot import Snapshot
from featurestore._read.opening import open_snapshot
from featurestore._sources.ingest import ingest
from featurestore._storage.base import is_url
from featurestore._storage.local import PathLike
from featurestore.torch._extract.background import Computed, ingest_in_background
from featurestore.torch._extract.job import Job, Provenance, provenance_in
from featurestore.torch._extract.rank_parts import Parts, parts_folder
from featurestore.torch._extract.recheck import Stored, recheck


def write_rows(job: Job, path: PathLike) -> Snapshot:
    """Call this on every rank."""
    options, earlier, parts = job.options, None, None
    source = Computed(job.samples.rows, job.identity, job.batches, lambda: job.provenance)
    if source.rows and not is_url(path):
        parts = Parts(job, parts_folder(path), source)
    if options.mode != "w":
        # The transaction reports a store that cannot be opened.
        with contextlib.suppress(FeatureStoreError):
            earlier = open_snapshot(path, options.storage_options)
        stored = _own_rows(job, earlier) + (parts.stored() if parts else [])
        job.ranks.gather(lambda: recheck(job, stored, 'Pass mode="w" to start again.'))

    def continuing(rows: Computed) -> Computed:
        return replace(rows, made_by=lambda: _common_provenance(earlier, rows.made_by()))

    try:
        if parts and (job.ranks.size > 1 or parts.starts()):
            return parts.write(
                path, lambda rows: ingest(path, continuing(rows), options, label="Merging")
            )
        return ingest_in_background(path, continuing(source), options)
    except StoreExistsError as error:
        raise StoreExistsError(
            f"{error} extract continues its own earlier run only with the same weights (seed any "
            'that are drawn at random), dataset, layers, pool and forward. mode="columns" adds '
            "features to a store."
        ) from None


def _own_rows(job: Job, earlier: Snapshot | None) -> list[Stored]:
    """Return the rows that this call would keep as its own. A finished append is repeated."""
    if earlier is None or earlier.origin is None or earlier.origin.fingerprint != job.fingerprint:
        return []
    start, is_repeated = earlier.origin.first_row, job.options.mode == "a" and earlier.complete
    return [] if is_repeated else [Stored(earlier, range(earlier.rows - start), start)]


def _common_provenance(earlier: Snapshot | None, new: Provenance) -> dict[str, Any]:
    """A column keeps its provenance only if that is true of all its rows."""
    if earlier is None or not earlier.rows:
        return dict(new)
    old, records = provenance_in(earlier), dict[str, Any]()
    resumes = not earlier.complete and earlier.origin and not earlier.origin.first_row
    for name, record in new.items():
        before = old.get(name, {})
        same = {**before, "device": None} == {**record, "device": None}
        records[name] = {**before, **record} if same or resumes else None
    return records
