"""Computing a few stored rows again, before a store is returned or resumed.

A fingerprint cannot see everything that changes a model's output: its class's code, a plain
attribute, a file's contents. Running rows from the dataset to the pooled result sees them all.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from featurestore._base.arguments import listing
from featurestore._errors import StoreExistsError
from featurestore._format.meanings import model_record
from featurestore._format.snapshot import Snapshot
from featurestore._plan.view import View
from featurestore._read.rows import read_row
from featurestore.torch._extract.job import Job, provenance_in
from featurestore.torch._extract.model import leaving_no_trace
from featurestore.torch._extract.tolerance import ACCELERATOR, across_kernels, agree, to_array

Values: TypeAlias = dict[str, list[Any]]

_ROWS = 4
# Another machine's kernels round differently.
_TOLERANCE = 1e-3
# An augmentation may leave most samples as they are, so it takes many seeds to rule one out.
_SEEDS = 24


class Stored(NamedTuple):
    """The dataset's `rows`, which a snapshot holds from its row `start` on."""

    snapshot: Snapshot
    rows: range
    start: int = 0


def recheck(job: Job, stored: list[Stored], advice: str, some_columns: bool = False) -> list[str]:
    """Refuse stored rows that the job does not give again. Return all the columns that it gives."""
    if not (stored := [each for each in stored if each.rows]):
        return []
    for snapshot, _, start in stored:
        # Only an append to other rows lacks it for a good reason.
        if not start and not provenance_in(snapshot):
            raise StoreExistsError(
                f"{snapshot.location} does not say what made its columns, so it comes from release "
                f"0.1, which may have stored padding or the wrong tensor. {advice}"
            )
    check = _Check(job, stored)
    if cause := check.difference(some_columns):
        raise StoreExistsError(
            f"{stored[0].snapshot.location} holds other values than this call gives: {cause}. The "
            "model's code, an attribute of it, the data or torch.autocast may have changed. "
            + advice
        )
    return list(check.fresh)


def slice_ranges(ranges: Sequence[range], start: int, stop: int) -> list[range]:
    """Return the slice `start:stop` of the concatenated ranges."""
    pairs = zip(ranges, itertools.accumulate(map(len, ranges), initial=0), strict=False)
    return [cut for rows, at in pairs if (cut := rows[max(start - at, 0) : max(stop - at, 0)])]


class _Check:
    def __init__(self, job: Job, stored: list[Stored]) -> None:
        self._job, self._runner, self._stored = job, job.runner, stored
        ranges = [each.rows for each in stored]
        places = np.linspace(0, sum(map(len, ranges)) - 1, _ROWS, dtype=int).tolist()
        self._rows = sorted({slice_ranges(ranges, at, at + 1)[0].start for at in places})
        self.fresh = self._computed(0)

    def difference(self, some_columns: bool) -> str | None:
        snapshot = self._stored[0].snapshot
        names = list(snapshot.by_name)
        if snapshot.origin and not some_columns:
            names = list(snapshot.origin.columns)
        if set(names) - set(self.fresh) or (len(names) < len(self.fresh) and not some_columns):
            return f"it got the columns {listing(names)}, not {listing(self.fresh)}"
        records = {name: model_record(snapshot.provenance(name)) for name in names}
        old, new = {k: v for k, v in records.items() if v}, self._job.describe_columns()
        for name in new.keys() & old.keys():
            before, after = (side[name].get("autocast", "off") for side in (old, new))
            if before != after:
                return f"autocast was {before} for {name!r}, and is {after}"
        tolerance = max(self._runner.passes.tolerance, _TOLERANCE)
        if any("device" in record for record in (*old.values(), *new.values())):
            tolerance = across_kernels(max(tolerance, ACCELERATOR))
        wrong = [name for name in names if not self._matches(name, self.fresh, tolerance)]
        if not wrong:
            return "it was made without autocast" if not old and self._lacked_autocast() else None
        # A column that differs between seeds is random, so only its fingerprint can be compared.
        for again in map(self._computed, range(1, _SEEDS)):
            wrong = [name for name in wrong if agree(again[name], self.fresh[name], tolerance)]
            if not wrong:
                return None
        return f"{listing(wrong)} differs when the rows {listing(self._rows)} are run again"

    def _computed(self, seed: int) -> Values:
        values: Values = {}
        with leaving_no_trace(self._job.forward.model, seed):
            for groups in self._job.samples.batches(self._rows, in_process=True):
                for name, column in self._runner(groups).items():
                    values.setdefault(name, []).extend(map(to_array, column))
        return values

    def _matches(self, name: str, values: Values, tolerance: float) -> bool:
        old = []
        for row in self._rows:
            snapshot, rows, start = next(each for each in self._stored if row in each.rows)
            old.append(read_row(View.of(snapshot).select([name]), start + row - rows.start)[name])
        return agree(old, values[name], tolerance, snapshot.by_name[name].precision)

    def _lacked_autocast(self) -> bool:
        """An append by 0.2 may have no provenance to say so, and the tolerance would hide it."""
        if (passes := self._runner.passes).autocast is None:
            return False
        # The model may need the autocast in order to run at all.
        with contextlib.suppress(RuntimeError), torch.autocast(passes.device.type, enabled=False):
            plain = self._computed(0)
            return any(
                self._matches(name, plain, 1e-5) and not self._matches(name, self.fresh, 1e-5)
                for name in self._runner.columns
            )
        return False
