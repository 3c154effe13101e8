"""Storing an extraction: as the rows of a store, or as further columns of one."""

import contextlib
import functools
import os
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Ragged
from featurestore._errors import ArgumentError, FeatureStoreError, SchemaError, StoreExistsError
from featurestore._format.snapshot import Snapshot
from featurestore._plan.view import View
from featurestore._read.opening import open_snapshot
from featurestore._read.rows import read
from featurestore._sources.base import Batches, SourceBatch, batch_length
from featurestore._sources.ingest import ingest
from featurestore._sources.joins import add_columns
from featurestore._storage.base import is_url, refuse_url
from featurestore._storage.local import PathLike
from featurestore._write import alter, resume
from featurestore._write.transaction import Change
from featurestore.torch._extract.background import Computed, ingest_in_background
from featurestore.torch._extract.job import Job, Provenance, provenance_in
from featurestore.torch._extract.keys import Keys
from featurestore.torch._extract.rank_parts import (
    FOR_COLUMNS,
    MisalignedError,
    Parts,
    parts_folder,
    remove_other_parts,
)
from featurestore.torch._extract.recheck import Stored, recheck
from featurestore.torch._extract.tolerance import agree

# New columns leave these alone. Those that store and dataset share show that rows line up.
_LABELS = ("id", "y")


def write_rows(job: Job, path: PathLike) -> Snapshot:
    """Call this on every rank."""
    options, earlier, parts = job.options, None, None
    source = Computed(job.samples.rows, job.identity, job.batches, lambda: job.provenance)
    source = replace(source, view=job.samples.view)
    if source.rows and not is_url(path):
        parts = Parts(job, parts_folder(path), source)
    if options.mode != "w":
        # The transaction reports a store that cannot be opened.
        with contextlib.suppress(FeatureStoreError):
            earlier = open_snapshot(path, options.storage_options)
        job.base = earlier
        stored = _own_rows(job, earlier) + (parts.stored() if parts else [])
        job.ranks.gather(lambda: recheck(job, stored, 'Pass mode="w" to start again.'))

    try:
        if parts and (job.ranks.size > 1 or parts.starts()):
            merge = functools.partial(ingest, path, options=options, label="Merging")
            return parts.write(path, merge)
        return ingest_in_background(path, source, options)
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


class NewColumns:
    """They are added in one commit, which cannot resume. So their rows wait in parts, which can."""

    # Set by `_line_up`: the store.
    _target: Snapshot
    # Set by `_is_done`: those of its columns that this job has added before.
    _added: list[str]

    def __init__(self, job: Job, path: PathLike, on: str | None) -> None:
        refuse_url(path, 'mode="columns"')
        self._job, self._path, self._on = job, path, on
        self._labels = _LABELS if on is None else (on, *_LABELS)

    def write(self) -> Snapshot:
        """Call this on every rank."""
        self._job.ranks.gather(self._line_up)
        job = self._job
        if all(job.ranks.gather(self._is_done)):
            return self._target
        source = Computed(job.samples.rows, job.identity, self._batches, self._provenance)
        if source.rows is None:
            return self._merge(source)
        # Parts fit only the rows that the store had, and only the columns that it lacked.
        key = resume.fingerprint(repr((job.identity, self._added)), job.options)
        folder = os.path.join(parts_folder(self._path), f"{_prefix(self._target)}{key:.16}")
        parts, advice = Parts(job, folder, source), f"Delete {folder} to start again."
        job.ranks.gather(lambda: recheck(job, parts.stored(), advice, some_columns=True))
        return parts.write(self._path, self._merge)

    def _line_up(self) -> None:
        """Give the job a sample for each stored row, in the store's order."""
        job, samples = self._job, self._job.samples
        self._target = target = open_snapshot(self._path)
        resume.refuse_unfinished_job(target, "adding columns")
        if samples.rows is None:
            if self._on is not None:
                raise ArgumentError(
                    "An IterableDataset cannot be read in the store's order. Extract it to a store "
                    f"of its own, and add its features with fst.add_columns and on={self._on!r}."
                )
            if samples.num_workers > 1:
                raise ArgumentError(
                    "Several workers interleave the samples of an IterableDataset, so they would "
                    f"not line up with the rows of {target.location}. Pass num_workers=1."
                )
        elif self._on is not None:
            order = Keys(self._on, samples, target, job.options.memory).in_stored_order()
            self._job = replace(job, samples=samples.take(order))
        elif len(samples.rows) != target.rows:
            raise SchemaError(
                f"{target.location} has {target.rows:,} rows, but the dataset has "
                f"{len(samples.rows):,} samples. Nothing was added. Pass the dataset that the "
                'store was made from, or match them by a key, as with on="id".'
            )
        elif samples.view is not None and _reorders(samples.view, target):
            raise SchemaError(
                f"The dataset is a view of {target.location} with its rows in another order, and "
                "features are added by position. Nothing was added. Pass the whole store."
            )

    def _is_done(self) -> bool:
        job, target = self._job, self._target
        # Ragged targets equal the store's only without their padding.
        job.forward.ragged |= {c.name for c in target.columns if c.is_ragged and c.name in _LABELS}
        records = provenance_in(target).items() if job.fingerprint else ()
        self._added = [name for name, record in records if record.get("job") == job.fingerprint]
        self._refuse_taken([*job.forward.layers, *job.forward.kept])
        if not self._added:
            return False
        added = replace(target, columns=tuple(map(target.by_name.__getitem__, self._added)))
        advice = f"To compute {listing(self._added)} again, first call fst.drop_columns."
        names = recheck(job, [Stored(added, range(target.rows))], advice, some_columns=True)
        return not self._to_add(names)

    def _to_add(self, names: Iterable[str]) -> list[str]:
        features = [*self._job.forward.layers, *self._job.provenance]
        skipped = [*self._added, *(name for name in self._labels if name not in features)]
        return [name for name in names if name not in skipped]

    def _refuse_taken(self, names: Iterable[str]) -> None:
        if taken := [name for name in self._to_add(names) if name in self._target.by_name]:
            raise StoreExistsError(
                f"{self._target.location} already has {listing(taken)}, and not from this model, "
                "dataset and options. Nothing was added. Choose another name, as in "
                "layers={'name': ...}, or first call fst.drop_columns."
            )

    def _batches(self, rows: range | None) -> Batches:
        start = rows.start if rows else 0
        with contextlib.closing(self._job.batches(rows)) as batches:
            for batch in batches:
                self._refuse_taken(batch)
                self._check_order(batch, start, start := start + batch_length(batch))
                yield {name: batch[name] for name in self._to_add(batch)}
                del batch

    def _check_order(self, batch: SourceBatch, start: int, stop: int) -> None:
        target = self._target
        shared = [name for name in self._labels if name in batch and name in target.by_name]
        if stop > target.rows:
            return
        # A key that the caller has named settles the order, whatever the other labels are.
        for name in shared if self._on is None else [self._on]:
            stored = read(View.of(target).select([name]), np.arange(start, stop), cached=True)[name]
            labels = stored.tolist() if isinstance(stored, Ragged) else stored
            tolerance = 1e-6 if name == "y" else 0
            if not agree(labels, batch[name], tolerance, target.by_name[name].precision):
                raise MisalignedError(
                    f"{target.location}: the dataset's {name!r} differs from the store's in the "
                    f"rows {start}:{stop}, so features could land in the wrong rows. Nothing was "
                    'added. Match them by a key, as with on="id"; or put the dataset in the '
                    f"store's order or, if it is, leave {name!r} out of its samples."
                )

    def _provenance(self) -> Provenance:
        job = self._job
        mark = {"job": job.fingerprint} if job.fingerprint else {}
        names = self._to_add([*job.provenance, *job.forward.kept])
        return {name: made for name in names if (made := {**job.provenance.get(name, {}), **mark})}

    def _lined_up_by(self, store: Snapshot) -> list[str | bytes]:
        return [_prefix(store), *(store.digest(n) for n in self._labels if n in store.by_name)]

    def _merge(self, source: Computed) -> Snapshot:
        options = self._job.options
        with Change(self._path, options) as change:
            if self._lined_up_by(change.state) != self._lined_up_by(self._target):
                raise StoreExistsError(f"{self._target.location} has just changed. Run this again.")
            remove_other_parts(self._path, FOR_COLUMNS, _prefix(self._target))
            snapshot = add_columns(change, source, on=None)
        return alter.update_attrs(self._path, options) if options.attrs else snapshot


def _reorders(view: View, target: Snapshot) -> bool:
    """Whether this is a view of the store with some row in another's place."""
    if any(snapshot.location != target.location for snapshot in view.snapshots):
        return False
    places = np.arange(len(view))
    return not np.array_equal(view.rows.at(places) % max(view.snapshots[0].rows, 1), places)


def _prefix(target: Snapshot) -> str:
    """Return a name that stays while columns are added, and changes with the store's rows."""
    first = next(iter(target.by_name), None)
    return f"{FOR_COLUMNS}{target.digest(first).hex()[:16] if first else ''}-"
