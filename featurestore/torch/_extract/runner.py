"""Running batches so that each row is what its sample gives alone, without padding.

A model may ignore a mask, count positions from the padding, or mix the rows of a batch. None of
that can be read off it. So a few rows of a batch are also run alone, and each column is taken from
the fastest way to run the batch that agrees with them. The last way is one sample at a time.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

from torch import Tensor

from featurestore._base.arguments import listing
from featurestore._errors import FeatureStoreError, SchemaError
from featurestore.torch._extract.axes import Axes
from featurestore.torch._extract.collate import Feed, joined_columns, unpadded_columns
from featurestore.torch._extract.compare import agree
from featurestore.torch._extract.forward import Passes, Result
from featurestore.torch._extract.inputs import Inputs, Kind
from featurestore.torch._extract.model import leaving_no_trace
from featurestore.torch._extract.pooling import Output, joined, pooled, steps_first

# Each column's rows: one Output that holds them all, or one for each row.
Outputs: TypeAlias = dict[str, list[Output]]
# What some rows of a batch give alone, by row and column.
Expected: TypeAlias = dict[int, dict[str, Output]]

_AS_GIVEN, _PADDED_ON_THE_RIGHT = "as given", "padded on the right"


class Runner:
    """Turns batches into columns. It learns about the model, so use one for a whole run."""

    def __init__(self, passes: Passes) -> None:
        self.passes, self._forward = passes, passes.forward
        # By feature column, once a pass has run.
        self._axes: dict[str, Axes] = {}
        self._has_halved = False
        # For each kind of padding, the most of it that a checked row had.
        self._checked: dict[Kind, int] = {}
        # For each kind of padding and way to run a batch, the columns that come out wrong.
        self._wrong: defaultdict[tuple[Kind, str], set[str]] = defaultdict(set)
        # Why samples that came in a batch had to run one at a time, if any did.
        self.why_slow: str | None = None

    @property
    def names(self) -> list[str]:
        return list(self._axes)

    def __call__(self, feed: Feed) -> dict[str, Any]:
        """Return a batch's features, on the CPU, and then its other columns."""
        parts: defaultdict[str, list[Tensor]] = defaultdict(list)
        others, ragged = [], self._forward.ragged
        for inputs, columns in feed.groups:
            outputs, known = self._outputs(inputs)
            others.append(unpadded_columns(columns, known, ragged))
            for name in self._axes:
                parts[name] += self._finished(name, outputs.pop(name))
        if clashes := [name for name in others[0] if name in parts]:
            raise SchemaError(
                f"The dataset already gives the column {listing(clashes)}. Store the features "
                "under another name."
            )
        features = {
            name: [row for part in own for row in part] if name in ragged else joined(name, own)
            for name, own in parts.items()
        }
        self.why_slow = feed.why_apart or self.why_slow
        return features | joined_columns(others)

    def _finished(self, name: str, outputs: list[Output]) -> list[Tensor]:
        how, ragged = self._forward.pool_of(name), name in self._forward.ragged
        if isinstance(how, str):
            tensors = [pooled(name, output, how) for output in outputs]
        else:
            tensors = [steps_first(name, output) for output in outputs]
        return [tensor.cpu() for tensor in (tensors if ragged else [joined(name, tensors)])]

    def _outputs(self, inputs: Inputs) -> tuple[Outputs, Inputs]:
        """Return each column's rows, and the inputs with all the padding that is known."""
        result, found = None, Outputs()
        may_make_mask = self.passes.makes_masks and not inputs.paddings
        if may_make_mask or not self._axes or self._wanted(inputs, _AS_GIVEN, found):
            result = self._run(inputs)
            inputs = result.inputs
        self._find_steps(inputs)
        expected = self._expected(inputs)
        if result is not None:
            self._take(result, inputs, _AS_GIVEN, expected, found)
        movable = inputs.kind.left and len(inputs.paddings) == 1 and inputs.paddings[0].axes
        if movable and self._wanted(inputs, _PADDED_ON_THE_RIGHT, found):
            result = self._run(inputs.padded_on_the_right())
            self._take(result, inputs, _PADDED_ON_THE_RIGHT, expected, found)
        if missing := [name for name in self._axes if name not in found]:
            found |= {name: [] for name in missing}
            for row in range(inputs.rows):
                alone = self._alone(inputs.row(row))
                for name in missing:
                    found[name].append(alone[name])
            if inputs.rows > 1:
                self.why_slow = _cause(missing, inputs)
        return found, inputs

    def _wanted(self, inputs: Inputs, way: str, found: Outputs) -> list[str]:
        """Return the columns that are still missing, and that this way has not got wrong."""
        if inputs.rows == 1 and inputs.kind.pads:
            return []
        return [n for n in self._axes if n not in found and n not in self._wrong[inputs.kind, way]]

    def _take(
        self, result: Result, inputs: Inputs, way: str, expected: Expected, found: Outputs
    ) -> None:
        """Add to `found` the columns that a pass got right."""
        for name in self._wanted(inputs, way, found):
            rows = self._axes[name].cut(result.tensors[name], result.inputs)
            if rows is not None and (
                self._agrees(name, rows, expected)
                or (not inputs.kind.pads and self._needs_a_batch(name, inputs, rows, expected))
                or (not inputs.kind.pads and self._is_random(name, inputs, expected))
            ):
                found[name] = rows
            else:
                self._wrong[inputs.kind, way].add(name)

    def _run(self, inputs: Inputs) -> Result:
        result, forward = self.passes(inputs), self._forward
        self._axes = self._axes or {
            name: Axes(name, by_step=forward.by_step(name), ragged=name in forward.ragged)
            for name in result.tensors
        }
        if result.tensors.keys() != self._axes.keys():
            raise SchemaError(
                f"forward returned {listing(result.tensors)}, and {listing(self._axes)} before. "
                "Return the same keys for every batch."
            )
        for name, tensor in result.tensors.items():
            self._axes[name].learn(tensor, result.inputs)
        return result

    def _alone(self, single: Inputs) -> dict[str, Output]:
        """Return what a batch of one gives without its padding."""
        failure, results, pads = None, [], single.kind.pads
        try:
            results.append(self._run(single.stripped()))
        except Exception as error:
            # A model with a fixed number of steps runs only with its padding.
            if not pads:
                raise
            failure = error
        # Samples that come padded give a column of fixed shape, unless it is pooled or ragged.
        whole = {n for n, axes in self._axes.items() if axes.steps and not axes.by_step}
        whole = whole if pads and single.prepadded else set()
        if failure or whole:
            results.append(self._run(single))
        found = {}
        for name, axes in self._axes.items():
            tensors, inputs = results[-1 if name in whole else 0]
            if (rows := axes.cut(tensors[name], inputs)) is None:
                raise SchemaError(
                    f"Column {name!r} got an output of shape {tuple(tensors[name].shape)} for a "
                    f"mask of {inputs.paddings[0].steps} steps, and the sample cannot be run "
                    "without its padding, so the padding cannot be told from the real steps. Cut "
                    "or pool the output in forward=, or leave the mask out to store every step."
                ) from failure
            found[name] = rows[0]
        return found

    # ---- Checks

    def _find_steps(self, inputs: Inputs) -> None:
        """Run half a row, which shows the axes of the steps even if no row is padded yet."""
        if inputs.paddings and inputs.paddings[0].steps > 1 and not self._has_halved:
            self._has_halved, shortfalls = True, inputs.shortfalls()
            with self._trial():
                self._run(inputs.row(shortfalls.index(min(shortfalls))).halved())

    def _expected(self, inputs: Inputs) -> Expected:
        """Run a few rows alone, if no batch like this one has been checked."""
        kind, shortfalls = inputs.kind, inputs.shortfalls()
        most = max(shortfalls)
        # More padding can show an effect that a little hid in the rounding.
        if inputs.rows == 1 or (kind in self._checked and most <= 2 * self._checked[kind]):
            return {}
        self._checked[kind] = most
        expected = {}
        for row in sorted({0, inputs.rows - 1, shortfalls.index(most)}):
            with self._trial():
                expected[row] = self._alone(inputs.row(row))
        return expected

    @contextlib.contextmanager
    def _trial(self, attempt: int = 0) -> Iterator[None]:
        """A model that cannot run one row, or so few steps, has nothing to be compared with."""
        try:
            with leaving_no_trace(self._forward.model, attempt):
                yield
        except (FeatureStoreError, Warning):
            raise
        except Exception:
            pass

    def _agrees(self, name: str, rows: list[Output], expected: Expected) -> bool:
        ours = [rows[0].tensor[row] if len(rows) == 1 else rows[row].tensor[0] for row in expected]
        theirs = [alone[name].tensor[0] for alone in expected.values()]
        return not expected or agree(ours, theirs, self.passes.tolerance)

    def _needs_a_batch(
        self, name: str, inputs: Inputs, rows: list[Output], expected: Expected
    ) -> bool:
        """Whether `squeeze()` inside the model has it mistake the axes of a batch of one."""
        alone = next(iter(expected.values()))[name].tensor
        reshaped = alone.shape[1:] != rows[0].tensor.shape[1:]
        return self._axes[name].squeezes and reshaped and inputs.has_tensors

    def _is_random(self, name: str, inputs: Inputs, expected: Expected) -> bool:
        """Whether two runs of one sample disagree, so that comparing values shows nothing."""
        row = next(iter(expected))
        with self._trial(attempt=1):
            again = self._alone(inputs.row(row))[name].tensor
            return not agree([again], [expected[row][name].tensor], self.passes.tolerance)
        return False


def _cause(names: list[str], inputs: Inputs) -> str:
    if inputs.kind.pads:
        return f"Padding changes what the model gives for {listing(names)}, or cannot be cut off."
    if not inputs.has_tensors:
        return f"The model may pad a batch to give {listing(names)}, and shows no mask."
    return (
        f"What the model gives for {listing(names)} depends on the other samples of a batch. It "
        "may take the first axis for time (batch_first=False), or use a batch's statistics."
    )
