"""Rows that ranks write to parts of their own, for rank 0 to merge.

A part is a store in a folder beside the path, named by its first row. Whatever parts a stopped run
left, the rows that they lack can be shared out among any number of ranks.
"""

import contextlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from featurestore._errors import FeatureStoreError, StorageError, StoreExistsError
from featurestore._format.snapshot import Snapshot
from featurestore._plan.budget import source_memory
from featurestore._plan.view import View
from featurestore._read.opening import open_snapshot
from featurestore._sources.arrays import Viewed
from featurestore._sources.base import Batches
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._write import resume
from featurestore._write.options import WriteOptions
from featurestore.torch._extract.background import Computed, ingest_in_background
from featurestore.torch._extract.extraction import Provenance, provenance_in
from featurestore.torch._extract.recheck import Stored
from featurestore.torch._ranks import Ranks

Ranges = list[tuple[int, int]]

# How the names of the subfolders begin that hold the parts of new columns.
FOR_COLUMNS = "columns-"


def parts_folder(path: PathLike) -> str:
    return f"{LocalStorage.at(path).location}.fst-parts"


@dataclass(frozen=True)
class Parts:
    """`compute` yields the batches of a range of rows, and then `made_by` says what made them."""

    folder: str
    rows: int
    identity: str
    compute: Callable[[range], Batches]
    made_by: Callable[[], Provenance]
    options: WriteOptions
    ranks: Ranks
    _provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def begun(self) -> bool:
        return bool(self._firsts())

    def stored(self) -> list[Stored]:
        """Return the rows that earlier runs of this extraction left in parts."""
        found = []
        for first in self._firsts():
            # A part that cannot be opened is reported, or removed, when the rows are shared out.
            with contextlib.suppress(FeatureStoreError):
                if self._is_own(first, part := open_snapshot(self._location(first))):
                    found.append(Stored(part, range(first, first + part.rows)))
        return found

    def write(self, path: PathLike, merge: Callable[[Computed], Snapshot]) -> Snapshot:
        """Call this on every rank. On rank 0, `merge` writes all the rows to `path`."""
        if self.ranks.rank:
            while self._round(lambda: None):
                pass
            return open_snapshot(path)
        try:
            # The ranks start only once the store is locked and known to lack rows.
            snapshot = merge(
                Computed(self.rows, self.identity, self._merged, self._provenance.copy)
            )
            self._remove()
        except Exception as error:
            if not self.ranks.failed:
                self.ranks.gather(lambda error=error: _raise(error))  # type: ignore[misc]
            raise
        finally:
            for folder in (self.folder, parts_folder(path)):
                # It stays if it holds parts, for other columns too.
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        self._round(lambda: None)
        return snapshot

    def _location(self, first: int) -> str:
        return os.path.join(self.folder, str(first))

    def _firsts(self) -> list[int]:
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return sorted(map(int, filter(str.isdecimal, names)))

    def _is_own(self, first: int, part: Snapshot) -> bool:
        return resume.is_own(part, resume.fingerprint(f"{self.identity}/{first}", self.options))

    def _remove(self) -> None:
        """Remove the parts, and their writers' locks."""
        for entry in os.scandir(self.folder) if os.path.isdir(self.folder) else []:
            if not entry.name.startswith(FOR_COLUMNS):
                shutil.rmtree(entry) if entry.is_dir() else os.remove(entry)

    def _round(self, plan: Callable[[], list[Ranges] | None]) -> bool:
        """Have each rank write the ranges that rank 0 plans for it, if there is a plan."""
        shares = self.ranks.gather(plan)[0]
        if shares is not None:
            self.ranks.gather(lambda: self._write_all(shares[self.ranks.rank]))
        return shares is not None

    def _write_all(self, ranges: Ranges) -> None:
        for first, stop in ranges:
            self._write(first, stop)

    def _write(self, first: int, stop: int) -> None:
        def compute(start: int) -> Batches:
            return self.compute(range(first + start, stop))

        source = Computed(stop - first, f"{self.identity}/{first}", compute, self.made_by)
        progress = self.options.progress and not self.ranks.rank
        options = replace(self.options, mode="x", attrs={}, progress=progress)
        ingest_in_background(self._location(first), source, options)

    def _merged(self, start: int) -> Batches:
        try:
            self._round(lambda: self._plan(start))
        finally:
            if not self.begun:
                self._remove()
        parts = self._found()
        if gaps := _gaps(parts, start, self.rows):
            raise StorageError(
                f"{self.folder} lacks rows {gaps[0][0]}:{gaps[0][1]}, which another rank has "
                "written. All ranks must see the same folder, so use a shared file system."
            )
        for part in parts.values():
            self._provenance.update(provenance_in(part))
        reading = replace(self.options, memory=source_memory(self.options.memory))
        for first, part in parts.items():
            if first + part.rows > start:
                yield from Viewed(View.of(part)).batches(start - first, reading)
                start = first + part.rows

    def _plan(self, start: int) -> list[Ranges]:
        """Share out the rows that no part holds, in equal runs."""
        if self.options.mode == "w":
            self._remove()
        os.makedirs(self.folder, exist_ok=True)
        gaps, size = _gaps(self._found(), start, self.rows), self.ranks.size
        missing = sum(stop - first for first, stop in gaps)
        shares: list[Ranges] = []
        for low, high in pairwise(missing * rank // size for rank in range(size + 1)):
            shares.append([])
            before = 0
            for first, stop in gaps:
                span = max(first + low - before, first), min(first + high - before, stop)
                shares[-1] += [span] if span[0] < span[1] else []
                before += stop - first
        return shares

    def _found(self) -> dict[int, Snapshot]:
        """Return the parts that hold rows, by their first row, in order."""
        parts = {}
        for first in self._firsts():
            part = open_snapshot(self._location(first))
            if not part.rows:
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(self._location(first))
            elif self._is_own(first, part):
                parts[first] = part
            else:
                raise StoreExistsError(
                    f"{self.folder} holds an unfinished run with other inputs or options. Finish "
                    'that run, or pass mode="w" to start again.'
                )
        return parts


def _gaps(parts: dict[int, Snapshot], start: int, stop: int) -> Ranges:
    gaps = []
    for first, end in [
        *((first, first + part.rows) for first, part in parts.items()),
        (stop, stop),
    ]:
        if first > start:
            gaps.append((start, first))
        start = max(start, end)
    return gaps


def _raise(error: Exception) -> None:
    raise error
