"""Rows that each rank writes to a part of its own, for rank 0 to merge.

A part is a store in a folder beside the path, named by its first row. Whatever parts a stopped run
left, the rows that they lack can be divided among any number of ranks.
"""

import contextlib
import functools
import glob
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from featurestore._errors import FeatureStoreError, SchemaError, StorageError, StoreExistsError
from featurestore._format.snapshot import Snapshot
from featurestore._plan.budget import source_memory
from featurestore._plan.view import View
from featurestore._read.opening import open_snapshot
from featurestore._sources.arrays import Viewed
from featurestore._sources.base import Batches
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._write import resume
from featurestore.torch._extract.background import Computed, ingest_in_background
from featurestore.torch._extract.job import Job, provenance_in
from featurestore.torch._extract.recheck import Stored, slice_ranges

# The prefix of the subfolders that hold the parts of new columns.
FOR_COLUMNS = "columns-"


class MisalignedError(SchemaError):
    """The dataset's rows are not the store's, so no part of this run can ever be merged."""


def parts_folder(path: PathLike) -> str:
    return f"{LocalStorage.at(path).location}.fst-parts"


def remove_other_parts(path: PathLike, kind: str, keep: str) -> None:
    """Remove the subfolders whose names start with `kind`, unless they start with `keep`."""
    for folder in glob.glob(f"{glob.escape(parts_folder(path))}/{kind}*"):
        if not os.path.basename(folder).startswith(keep):
            shutil.rmtree(folder)
    with contextlib.suppress(OSError):
        os.rmdir(parts_folder(path))


@dataclass(frozen=True)
class Parts:
    job: Job
    folder: str
    source: Computed
    _provenance: dict[str, Any] = field(default_factory=dict)

    def starts(self) -> list[int]:
        """Return the first row of each part, whichever job wrote it."""
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return sorted(map(int, filter(str.isdecimal, names)))

    def stored(self) -> list[Stored]:
        """Return this job's parts that hold rows, in order. `_plan` deals with any others."""
        parts = []
        for start in self.starts():
            fingerprint = resume.fingerprint(f"{self.source.identity}/{start}", self.job.options)
            with contextlib.suppress(FeatureStoreError):
                part = open_snapshot(f"{self.folder}/{start}")
                if part.rows and resume.is_own(part, fingerprint):
                    parts.append(Stored(part, range(start, start + part.rows)))
        return parts

    def write(self, path: PathLike, merge: Callable[[Computed], Snapshot]) -> Snapshot:
        """Call this on every rank. On rank 0, `merge` writes all the rows to `path`."""
        ranks = self.job.ranks
        if ranks.rank:
            while self._round():
                pass
            return open_snapshot(path)
        try:
            # The ranks start only once the store is locked and known to lack rows.
            merged = replace(self.source, compute=self._merged, made_by=self._provenance.copy)
            snapshot = merge(merged)
            self._remove()
        except Exception as error:
            if isinstance(error, MisalignedError):
                self._remove()
            if not ranks.failed:
                ranks.gather(functools.partial(_raise, error))
            raise
        finally:
            for folder in (self.folder, parts_folder(path)):
                # It stays if it holds parts, for other columns too.
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        self._round()
        return snapshot

    def _remove(self) -> None:
        """Remove the parts, and their writers' locks."""
        for entry in os.scandir(self.folder) if os.path.isdir(self.folder) else []:
            if not entry.name.startswith(FOR_COLUMNS):
                shutil.rmtree(entry) if entry.is_dir() else os.remove(entry)

    def _round(self, rows: range | None = None) -> bool:
        """Have all ranks compute the `rows` that rank 0 names. With none, the run is over."""
        ranks = self.job.ranks
        if shares := ranks.gather(lambda: [] if rows is None else self._plan(rows))[0]:
            ranks.gather(lambda: self._write_share(shares[ranks.rank]))
        return bool(shares)

    def _plan(self, rows: range) -> list[list[range]]:
        """Divide the rows that no part holds equally among the ranks."""
        if self.job.options.mode == "w":
            self._remove()
        os.makedirs(self.folder, exist_ok=True)
        parts, size = self.stored(), self.job.ranks.size
        for start in set(self.starts()) - {part.rows.start for part in parts}:
            if open_snapshot(f"{self.folder}/{start}").rows:
                raise StoreExistsError(
                    f"{self.folder} holds an unfinished run with other inputs or options. Finish "
                    'that run, or pass mode="w" to start again.'
                )
            shutil.rmtree(f"{self.folder}/{start}", ignore_errors=True)
        gaps = _gaps(parts, rows)
        cuts = (sum(map(len, gaps)) * rank // size for rank in range(size + 1))
        return [slice_ranges(gaps, start, stop) for start, stop in pairwise(cuts)]

    def _write_share(self, share: list[range]) -> None:
        progress = self.job.options.progress and not self.job.ranks.rank
        options = replace(self.job.options, mode="x", attrs={}, progress=progress)
        for rows in share:
            part = replace(self.source, rows=rows, identity=f"{self.source.identity}/{rows.start}")
            ingest_in_background(f"{self.folder}/{rows.start}", part, options)

    def _merged(self, rows: range | None) -> Batches:
        assert rows is not None
        try:
            self._round(rows)
        finally:
            if not self.starts():
                self._remove()
        if gaps := _gaps(parts := self.stored(), rows):
            raise StorageError(
                f"{self.folder} lacks rows {gaps[0].start}:{gaps[0].stop}, which another rank has "
                "written. All ranks must see the same folder, so use a shared file system."
            )
        for part in parts:
            self._provenance.update(provenance_in(part.snapshot))
        reading = replace(self.job.options, memory=source_memory(self.job.options.memory))
        start = rows.start
        for snapshot, held, _ in parts:
            if held.stop > start:
                yield from Viewed(View.of(snapshot)).batches(start - held.start, reading)
                start = held.stop


def _gaps(parts: list[Stored], rows: range) -> list[range]:
    """Return those of the rows that no part holds."""
    starts = [rows.start, *(max(part.rows.stop, rows.start) for part in parts)]
    stops = [*(part.rows.start for part in parts), rows.stop]
    return [gap for gap in map(range, starts, stops) if gap]


def _raise(error: Exception) -> None:
    raise error
