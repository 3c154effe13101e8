"""Computing a few stored rows again, before a store is returned or continued.

A fingerprint cannot see everything that changes a model's output: its class's code, a plain
attribute, a file's contents. Running rows from the dataset to the pooled result sees them all.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from featurestore._base.arguments import listing
from featurestore._base.rows import Array
from featurestore._errors import StoreExistsError
from featurestore._format.precision import KeepBits, Precision
from featurestore._format.snapshot import Snapshot
from featurestore._plan.view import View
from featurestore._read.rows import read_row
from featurestore.torch._extract.compare import agree, to_array
from featurestore.torch._extract.extraction import Extraction, provenance_in
from featurestore.torch._extract.identity import digest
from featurestore.torch._extract.model import leaving_no_trace
from featurestore.torch._seeds import seeded

Values: TypeAlias = dict[str, list[Any]]

_ROWS = 4
# Another machine's kernels round differently, and an accelerator's most of all.
_TOLERANCE, _ACROSS_DEVICES = 1e-3, 5e-3
# An augmentation may leave most samples as they are, so it takes many draws to rule one out.
_DRAWS = 24
_MANTISSA_BITS = {"float16": 10, "bfloat16": 7}


class Stored(NamedTuple):
    """The dataset's `rows`, which a snapshot holds from its row `start` on."""

    snapshot: Snapshot
    rows: range
    start: int = 0


def recheck(
    extraction: Extraction,
    stored: Sequence[Stored],
    advice: str,
    *,
    some: bool = False,
) -> list[str]:
    """Refuse stored rows that the extraction no longer gives. Return all the columns that it gives.

    `some` says that the snapshots need not hold all of those.
    """
    stored = [each for each in stored if each.rows]
    if not stored:
        return []
    check = _Check(extraction, stored)
    if cause := check.difference(some=some):
        raise StoreExistsError(
            f"{stored[0].snapshot.location} holds other values than this call gives: {cause}. The "
            "model's code, an attribute of it, the data or torch.autocast may have changed. "
            + advice
        )
    return list(check.fresh)


class _Check:
    def __init__(self, extraction: Extraction, stored: Sequence[Stored]) -> None:
        self._extraction, self._runner, self._stored = extraction, extraction.runner, stored
        self._samples = replace(extraction.samples, num_workers=0)
        self._records = provenance_in(stored[0].snapshot)
        self._rows = _spread([each.rows for each in stored])
        self.fresh = self._computed(0)
        if not self._records and (padded := self._padded_batch()):
            self._rows = sorted({*self._rows, *padded})
            self.fresh = self._computed(0)

    def difference(self, *, some: bool) -> str | None:
        snapshot = self._stored[0].snapshot
        names = snapshot.origin.columns if snapshot.origin and not some else list(snapshot.by_name)
        if not (self.fresh.keys() >= set(names) if some else self.fresh.keys() == set(names)):
            return f"it got the columns {listing(names)}, not {listing(self.fresh)}"
        now = self._extraction.describe_columns()
        for name in now.keys() & self._records.keys() & set(names):
            before, after = (side[name].get("autocast", "off") for side in (self._records, now))
            if before != after:
                return f"autocast was {before} for {name!r}, and is {after}"
        across = any("device" in record for record in (*self._records.values(), *now.values()))
        tolerance = max(self._runner.passes.tolerance, _ACROSS_DEVICES if across else _TOLERANCE)
        wrong = [name for name in names if not self._matches(name, self.fresh, tolerance)]
        if not wrong:
            return "it was made without autocast" if self._lacked_autocast() else None
        if self._draws_samples():
            return None
        for attempt in (1, 2):
            again = self._computed(attempt)
            wrong = [name for name in wrong if agree(again[name], self.fresh[name], tolerance)]
        rows = listing(self._rows)
        return f"{listing(wrong)} differs when the rows {rows} are run again" if wrong else None

    def _computed(self, attempt: int) -> Values:
        values: Values = {}
        with leaving_no_trace(self._extraction.forward.model, attempt):
            for feed in self._samples.feeds(self._rows):
                for name, column in self._runner(feed).items():
                    values.setdefault(name, []).extend(map(to_array, column))
        return values

    def _matches(self, name: str, values: Values, tolerance: float) -> bool:
        old = []
        for row in self._rows:
            snapshot, rows, start = next(each for each in self._stored if row in each.rows)
            old.append(read_row(View.of(snapshot).select([name]), start + row - rows.start)[name])
        precision = snapshot.by_name[name].precision
        slack = [_rounding(row, precision) for row in values[name]] if precision else []
        return agree(old, values[name], tolerance, slack)

    def _draws_samples(self) -> bool:
        """Whether the dataset gives other samples each time. Then only the fingerprint counts."""

        def drawn(draw: int) -> str:
            with seeded("draw", draw):
                feeds = list(self._samples.feeds(self._rows))
            return digest([(g.inputs.values, g.columns) for feed in feeds for g in feed.groups])

        first = drawn(0)
        return any(drawn(draw) != first for draw in range(1, _DRAWS))

    # ---- Stores of the first release, which have no provenance

    def _padded_batch(self) -> range | None:
        """Return a batch whose padding the first release may have stored."""
        rows, size = self._stored[0].rows, self._samples.batch_size
        with seeded("check"), contextlib.closing(self._samples.feeds(rows)) as feeds:
            for number, feed in enumerate(feeds):
                inputs = [group.inputs for group in feed.groups]
                padded = feed.why_apart or any(any(each.shortfalls()) for each in inputs)
                if padded or self._runner.passes.makes_masks:
                    return rows[number * size :][:size]
                if not any(each.paddings for each in inputs):
                    break
        return None

    def _lacked_autocast(self) -> bool:
        """Autocast's own tolerance would hide that, so see whether the rows match without it."""
        passes = self._runner.passes
        if self._records or passes.autocast is None:
            return False
        # The model may need the autocast in order to run at all.
        with contextlib.suppress(RuntimeError), torch.autocast(passes.device.type, enabled=False):
            plain = self._computed(0)
            return any(
                self._matches(name, plain, 1e-5) and not self._matches(name, self.fresh, 1e-5)
                for name in self._runner.names
            )
        return False


def _spread(ranges: list[range]) -> list[int]:
    """Return the first and the last of these rows, and some between."""
    places = np.linspace(0, sum(map(len, ranges)) - 1, _ROWS).astype(int).tolist()
    rows = set()
    for each in ranges:
        rows |= {each[place] for place in places if 0 <= place < len(each)}
        places = [place - len(each) for place in places]
    return sorted(rows)


def _rounding(row: Array, precision: Precision) -> Array:
    """Return the most that storing with a precision moves each value."""
    size = np.abs(np.nan_to_num(row)).astype(np.float64)
    if precision == "int8":
        return np.full(row.shape, size.max(initial=0) / 127)
    bits = precision.bits if isinstance(precision, KeepBits) else _MANTISSA_BITS[str(precision)]
    return np.asarray(size / 2 ** (bits + 1))
