"""Storing an extraction as the rows of a store."""

import contextlib
from dataclasses import replace
from typing import Any

from featurestore._errors import FeatureStoreError, StoreExistsError
from featurestore._format.snapshot import Snapshot
from featurestore._read.opening import open_snapshot
from featurestore._sources.base import Batches
from featurestore._sources.ingest import ingest
from featurestore._storage.base import is_url
from featurestore._storage.local import PathLike
from featurestore._write import resume
from featurestore._write.options import WriteOptions
from featurestore.torch._extract.background import Computed, ingest_in_background
from featurestore.torch._extract.extraction import Extraction, Provenance, provenance_in
from featurestore.torch._extract.parts import Parts, parts_folder
from featurestore.torch._extract.recheck import Stored, recheck
from featurestore.torch._ranks import Ranks


def write_rows(
    extraction: Extraction, path: PathLike, options: WriteOptions, ranks: Ranks
) -> Snapshot:
    rows, identity = extraction.rows, extraction.identity
    earlier, parts = _earlier(path, options), None
    stored = _own_rows(earlier, identity, options)
    if rows and identity and not is_url(path):
        compute, made_by = extraction.batches, lambda: extraction.provenance
        parts = Parts(parts_folder(path), rows, identity, compute, made_by, options, ranks)
        stored += parts.stored() if options.mode != "w" else []

    def after_earlier(source: Computed) -> Computed:
        return replace(source, made_by=lambda: _continued(earlier, source.made_by()))

    def merge(source: Computed) -> Snapshot:
        return ingest(path, after_earlier(source), options, label="Merging")

    def from_row(start: int) -> Batches:
        return extraction.batches(None if rows is None else range(start, rows))

    try:
        ranks.gather(lambda: recheck(extraction, stored, 'Pass mode="w" to start again.'))
        if parts is not None and (ranks.size > 1 or parts.begun):
            return parts.write(path, merge)
        source = Computed(rows, identity, from_row, lambda: extraction.provenance)
        return ingest_in_background(path, after_earlier(source), options)
    except StoreExistsError as error:
        raise StoreExistsError(
            f"{error} extract continues its own earlier run only with the same weights (seed any "
            'that are drawn at random), dataset, layers, pool and forward. mode="columns" adds '
            "features to a store."
        ) from None


def _earlier(path: PathLike, options: WriteOptions) -> Snapshot | None:
    """Return the store whose rows will be kept. The transaction reports what cannot be opened."""
    if options.mode != "w":
        with contextlib.suppress(FeatureStoreError):
            return open_snapshot(path, options.storage_options)
    return None


def _own_rows(
    earlier: Snapshot | None, identity: str | None, options: WriteOptions
) -> list[Stored]:
    if earlier is None or (origin := earlier.origin) is None:
        return []
    if origin.fingerprint != resume.fingerprint(identity, options):
        return []
    if options.mode == "a" and earlier.complete:
        return []
    return [Stored(earlier, range(earlier.rows - origin.first_row), origin.first_row)]


def _continued(earlier: Snapshot | None, new: Provenance) -> dict[str, Any]:
    """A column has a record only if it is true of all its rows."""
    if earlier is None or not earlier.rows:
        return dict(new)
    old = provenance_in(earlier)
    resumes = resume.has_unfinished_job(earlier) and earlier.origin and not earlier.origin.first_row
    records: dict[str, Any] = {}
    for name, record in new.items():
        before = old.get(name, {})
        same = {**before, "device": None} == {**record, "device": None}
        records[name] = {**before, **record} if same or resumes else None
    return records
