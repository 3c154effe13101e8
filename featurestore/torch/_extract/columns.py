"""Storing an extraction as further columns of a store.

Columns are added in one commit, which cannot be resumed. So their rows are first written to parts,
which can.
"""

import contextlib
import glob
import os
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Ragged
from featurestore._errors import ArgumentError, SchemaError, StoreExistsError, warn
from featurestore._format.snapshot import Snapshot
from featurestore._plan.view import View
from featurestore._read.opening import open_snapshot
from featurestore._read.rows import read
from featurestore._sources.base import Batches, SourceBatch, batch_length
from featurestore._sources.ingest import add_columns
from featurestore._storage.base import refuse_url
from featurestore._storage.local import PathLike
from featurestore._write import alter, resume
from featurestore._write.options import WriteOptions
from featurestore.torch._extract.background import Computed
from featurestore.torch._extract.compare import agree
from featurestore.torch._extract.extraction import Extraction, Provenance, provenance_in
from featurestore.torch._extract.parts import FOR_COLUMNS, Parts, parts_folder
from featurestore.torch._extract.recheck import Stored, recheck
from featurestore.torch._ranks import Ranks

_LEFT_ALONE = ("y", "id")


class NewColumns:
    def __init__(
        self, extraction: Extraction, path: PathLike, options: WriteOptions, ranks: Ranks
    ) -> None:
        refuse_url(path, 'mode="columns"')
        self._extraction, self._path, self._options, self._ranks = extraction, path, options, ranks
        self._fingerprint = resume.fingerprint(extraction.identity, options)
        self._has_warned = False
        # Set by `_is_done`: the store, and those of its columns that this extraction has added.
        self._target: Snapshot
        self._added: list[str]

    def write(self) -> Snapshot:
        """Call this on every rank."""
        if all(self._ranks.gather(self._is_done)):
            return self._target
        rows, identity = self._extraction.rows, self._extraction.identity
        if rows is None or identity is None:
            return self._merge(Computed(None, None, lambda _: self._batches(None), self._made_by))
        # Parts fit only the rows that the store had, and only the columns that it lacked.
        job = resume.fingerprint(repr((identity, self._added)), self._options)
        folder = os.path.join(parts_folder(self._path), f"{_prefix(self._target)}{job:.16}")
        parts = Parts(
            folder, rows, identity, self._batches, self._made_by, self._options, self._ranks
        )
        advice = f"Delete {folder} to start again."
        self._ranks.gather(lambda: recheck(self._extraction, parts.stored(), advice, some=True))
        return parts.write(self._path, self._merge)

    def _is_done(self) -> bool:
        extraction = self._extraction
        self._target = target = open_snapshot(self._path)
        resume.refuse_unfinished_job(target, "adding columns")
        if extraction.rows not in (None, target.rows):
            raise SchemaError(
                f"{target.location} has {target.rows:,} rows, but the dataset has "
                f"{extraction.rows:,} samples. Nothing was added. Pass the dataset that the store "
                "was made from."
            )
        if extraction.rows is None and extraction.samples.num_workers > 1:
            raise ArgumentError(
                "Several workers interleave the samples of an IterableDataset, so they would not "
                f"line up with the rows of {target.location}. Pass num_workers=1."
            )
        records = provenance_in(target).items() if self._fingerprint else ()
        self._added = [name for name, made in records if made.get("job") == self._fingerprint]
        self._refuse_taken([*extraction.forward.layers, *extraction.samples.kept])
        if not self._added:
            return False
        # Only the columns that this extraction added.
        own = replace(target, columns=tuple(target.by_name[name] for name in self._added))
        advice = f"To compute {listing(self._added)} again, first call fst.drop_columns."
        names = recheck(extraction, [Stored(own, range(target.rows))], advice, some=True)
        return not self._lacking(names)

    def _lacking(self, names: Collection[str]) -> list[str]:
        features = [*self._extraction.forward.layers, *self._extraction.provenance]
        skipped = [*self._added, *(name for name in _LEFT_ALONE if name not in features)]
        return [name for name in names if name not in skipped]

    def _refuse_taken(self, names: Collection[str]) -> None:
        if taken := [name for name in self._lacking(names) if name in self._target.by_name]:
            raise StoreExistsError(
                f"{self._target.location} already has {listing(taken)}, and not from this model, "
                "dataset and options. Nothing was added. Choose another name, as in "
                "layers={'name': ...}, or first call fst.drop_columns."
            )

    def _batches(self, rows: Sequence[int] | None) -> Batches:
        start = rows[0] if rows else 0
        with contextlib.closing(self._extraction.batches(rows)) as batches:
            for batch in batches:
                self._refuse_taken(batch)
                stop = start + batch_length(batch)
                self._compare_labels(batch, start, stop)
                yield {name: batch[name] for name in self._lacking(batch)}
                start = stop
                del batch

    def _compare_labels(self, batch: SourceBatch, start: int, stop: int) -> None:
        """Rows are matched by position, so other labels may mean another order."""
        target = self._target
        names = [name for name in _LEFT_ALONE if name in batch and name in target.by_name]
        if self._has_warned or stop > target.rows or not names:
            return
        stored = read(View.of(target).select(names), np.arange(start, stop), cached=True)
        for name, values in stored.items():
            rows = values.tolist() if isinstance(values, Ragged) else values
            if target.by_name[name].precision is None and not agree(rows, batch[name], 1e-6):
                self._has_warned = True
                warn(
                    f"{target.location}: the dataset's {name!r} differs from the store's in the "
                    f"rows {start}:{stop}. The store keeps its own, and the features are added by "
                    "position, so make sure that the dataset is in the store's order."
                )

    def _made_by(self) -> Provenance:
        features = self._extraction.provenance
        job = {"job": self._fingerprint} if self._fingerprint else {}
        names = self._lacking([*features, *self._extraction.samples.kept])
        return {name: made for name in names if (made := {**features.get(name, {}), **job})}

    def _merge(self, source: Computed) -> Snapshot:
        def compute(start: int) -> Batches:
            # The store is locked by now.
            if _prefix(open_snapshot(self._path)) != (prefix := _prefix(self._target)):
                raise StoreExistsError(f"{self._target.location} has just changed. Run this again.")
            for folder in glob.glob(f"{glob.escape(parts_folder(self._path))}/{FOR_COLUMNS}*"):
                if not os.path.basename(folder).startswith(prefix):
                    shutil.rmtree(folder)
            return source.compute(start)

        checked, options = replace(source, compute=compute), self._options
        snapshot = add_columns(self._path, checked, options, on=None, overwrite=False)
        return alter.update_attrs(self._path, options) if options.attrs else snapshot


def _prefix(target: Snapshot) -> str:
    """Return a name that stays while columns are added, and changes with the store's rows."""
    first = next(iter(target.by_name), None)
    return f"{FOR_COLUMNS}{target.digest(first).hex()[:16] if first else ''}-"
