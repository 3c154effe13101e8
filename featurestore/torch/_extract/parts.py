"""An extraction over several ranks: each writes ranges of rows to parts, and rank 0 merges them.

A part is a store in `<path>.fst-parts`, named by its first row. Whatever parts a stopped run left,
the rows that they lack can be shared out among any number of ranks.
"""

import contextlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from featurestore._errors import ArgumentError, StorageError, StoreExistsError
from featurestore._format.snapshot import Snapshot
from featurestore._ingest.arrays import Viewed
from featurestore._ingest.base import Batches
from featurestore._ingest.ingest import ingest
from featurestore._plan.budget import source_memory
from featurestore._plan.view import View
from featurestore._read.opening import open_snapshot
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._write.options import WriteOptions
from featurestore.torch._extract.relay import Computed, ingest_behind
from featurestore.torch._ranks import Ranks

Ranges = list[tuple[int, int]]


def parts_folder(path: PathLike) -> str:
    return f"{LocalStorage.at(path).location}.fst-parts"


@dataclass(frozen=True)
class Parts:
    """`compute` yields the batches from one row up to another."""

    path: PathLike
    rows: int
    identity: str
    compute: Callable[[int, int], Batches]
    options: WriteOptions
    ranks: Ranks

    def write(self) -> Snapshot:
        """Call this on every rank."""
        if len(set(self.ranks.gather(lambda: (self.identity, self._layout)))) > 1:
            raise ArgumentError(
                f"{self.path}: the ranks differ in their weights, dataset or options, so their "
                "rows do not belong in one store. Load the same weights on each, and seed any "
                "that are drawn at random. For a store on each rank, pass distributed=False."
            )
        if self.ranks.rank:
            while self._round(lambda: None):
                pass
            return open_snapshot(self.path)
        try:
            # The ranks start only once the store is locked and known to lack rows.
            source = Computed(self.rows, self.identity, self._merged)
            snapshot = ingest(self.path, source, self.options, label="Merging")
            if os.path.isdir(self._folder):
                shutil.rmtree(self._folder)
        except Exception as error:
            if not self.ranks.failed:
                self.ranks.gather(lambda error=error: _raise(error))  # type: ignore[misc]
            raise
        self._round(lambda: None)
        return snapshot

    @property
    def _folder(self) -> str:
        return parts_folder(self.path)

    @property
    def _layout(self) -> str:
        return self.options.describe_layout()

    @property
    def _stamp(self) -> dict[str, str]:
        return {"extraction": self.identity, "layout": self._layout}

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
            return self.compute(first + start, stop)

        source = Computed(stop - first, f"{self.identity}/{first}", compute)
        progress = self.options.progress and not self.ranks.rank
        options = replace(self.options, mode="x", attrs=self._stamp, progress=progress)
        ingest_behind(os.path.join(self._folder, str(first)), source, options, "Extracting")

    def _merged(self, start: int) -> Batches:
        self._round(lambda: self._plan(start))
        parts = self._found()
        if gaps := _gaps(parts, start, self.rows):
            raise StorageError(
                f"{self._folder} lacks rows {gaps[0][0]}:{gaps[0][1]}, which another rank has "
                "written. All ranks must see the same folder, so use a shared file system."
            )
        reading = replace(self.options, memory=source_memory(self.options.memory))
        for first, part in parts.items():
            if first + part.rows > start:
                yield from Viewed(View.of(part)).batches(start - first, reading)
                start = first + part.rows

    def _plan(self, start: int) -> list[Ranges]:
        """Share out the rows that no part holds, in equal runs."""
        if self.options.mode == "w" and os.path.isdir(self._folder):
            shutil.rmtree(self._folder)
        os.makedirs(self._folder, exist_ok=True)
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
        for first in sorted(map(int, filter(str.isdecimal, os.listdir(self._folder)))):
            part = open_snapshot(location := os.path.join(self._folder, str(first)))
            if not part.rows:
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(location)
            elif part.attrs == self._stamp:
                parts[first] = part
            else:
                raise StoreExistsError(
                    f"{self._folder} holds an unfinished run with other inputs or options. Finish "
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
