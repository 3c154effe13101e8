"""Batch invariance: each row is what its sample gives alone, without padding.

A model may ignore a mask, count positions from the padding, or mix the rows of a batch. None of
that can be read off it. So a few rows of a batch are also run alone, and each column is taken from
the fastest way to run the batch that agrees with them. The last way is one sample at a time.
"""

from collections import defaultdict
from typing import Any, TypeAlias

from torch import Tensor

from featurestore._base.arguments import listing
from featurestore._errors import SchemaError
from featurestore.torch._extract.channels import tracing_channels
from featurestore.torch._extract.collate import Group, joined_columns, unpadded_columns
from featurestore.torch._extract.forward import Pass, Passes
from featurestore.torch._extract.inputs import Inputs, PaddingKind
from featurestore.torch._extract.model import is_refusal, leaving_no_trace, trial
from featurestore.torch._extract.outputs import FeatureColumn, Output
from featurestore.torch._extract.tolerance import across_kernels, agree

# Each column's rows: one Output that holds them all, or one for each row.
Outputs: TypeAlias = dict[str, list[Output]]
# What some rows of a batch give alone, by row and column.
Expected: TypeAlias = dict[int, dict[str, Output]]

_WAYS = ("as given", "padded on the right")
_FAILED_ALONE = (
    "extract ran one sample alone, to check that padding and the rest of its batch do not change "
    "its features. The model must be able to run a batch of one."
)
_COLLATED_APART = (
    "collate_fn gives a sample other values in a batch than by itself: it may pad with no mask or "
    "lengths, sort the batch, or draw random numbers."
)


class InvariantRunner:
    """Turns batches into columns. It learns about the model, so use one for a whole run."""

    def __init__(self, passes: Passes) -> None:
        self.passes, self._forward = passes, passes.forward
        # Empty until a pass has run.
        self.columns: dict[str, FeatureColumn] = {}
        # Why samples that came in a batch had to run one at a time, if any did.
        self.why_slow: str | None = None
        self._has_halved = self._has_traced = False
        # For each kind of padding, the most of it that a checked row had.
        self._checked: dict[PaddingKind, int] = {}
        # For each kind of padding and way to run a batch, the columns that come out wrong.
        self._wrong: defaultdict[tuple[PaddingKind, str], set[str]] = defaultdict(set)

    def __call__(self, groups: list[Group]) -> dict[str, Any]:
        """Return a batch's features, on the CPU, and then its other columns."""
        features, others = defaultdict[str, list[Tensor]](list), []
        for group in groups:
            outputs, inputs = self._outputs(group.inputs)
            others.append(unpadded_columns(group.columns, inputs, self._forward.ragged))
            for name, column in self.columns.items():
                features[name] += column.finished(outputs.pop(name))
            self.why_slow = _COLLATED_APART if group.collated_apart else self.why_slow
        if clashes := [name for name in others[0] if name in features]:
            raise SchemaError(
                f"The dataset already gives the column {listing(clashes)}. Store the features "
                "under another name."
            )
        joined = {name: column.joined(features[name]) for name, column in self.columns.items()}
        return joined | joined_columns(others)

    def _outputs(self, inputs: Inputs) -> tuple[Outputs, Inputs]:
        """Return each column's rows, and the inputs with all the padding that is known."""
        done, outputs = None, Outputs()
        may_make_mask = self.passes.makes_masks and not inputs.paddings
        if may_make_mask or not self.columns or self._wanted(inputs, "as given", outputs):
            done = self._run(inputs)
            inputs = done.inputs
        if done and not self._has_traced:
            self._find_channels(done)
        expected = self._expected(inputs)
        movable = inputs.kind.left and len(inputs.paddings) == 1 and inputs.paddings[0].axes
        for way in _WAYS if movable else _WAYS[:1]:
            if (wanted := self._wanted(inputs, way, outputs)) and way == "padded on the right":
                done = self._run(inputs.padded_on_the_right())
            for name in wanted:
                rows = done and self.columns[name].unpadded(done.tensors[name], done.inputs)
                if rows and self._agrees(name, rows, inputs, expected):
                    outputs[name] = rows
                else:
                    self._wrong[inputs.kind, way].add(name)
        if missing := [name for name in self.columns if name not in outputs]:
            for alone in map(self._alone, map(inputs.row, range(inputs.rows))):
                for name in missing:
                    outputs.setdefault(name, []).append(alone[name])
            self.why_slow = _cause(missing, inputs) if inputs.rows > 1 else self.why_slow
        return outputs, inputs

    def _find_channels(self, done: Pass) -> None:
        """Trace one row or, if the model refuses that, the batch."""
        self._has_traced = True
        names = [n for n, each in self.columns.items() if each.by_step and done.tensors[n].ndim > 2]
        for inputs in (done.inputs.row(0), done.inputs) if names else ():
            with trial(self._forward.model), tracing_channels() as axes:
                tensors = self.passes(inputs).tensors
                for name in names:
                    self.columns[name].channels = axes.get(tensors[name])
                return

    def _wanted(self, inputs: Inputs, way: str, outputs: Outputs) -> list[str]:
        """Return the columns that are still missing, and that this way has not got wrong."""
        if inputs.rows == 1 and inputs.kind.pads:
            return []
        wrong = self._wrong[inputs.kind, way]
        return [name for name in self.columns if name not in outputs and name not in wrong]

    def _run(self, inputs: Inputs) -> Pass:
        done = self.passes(inputs)
        self.columns = self.columns or {name: self._forward.column(name) for name in done.tensors}
        if done.tensors.keys() != self.columns.keys():
            raise SchemaError(
                f"forward returned {listing(done.tensors)}, and {listing(self.columns)} before. "
                "Return the same keys for every batch."
            )
        for name, tensor in done.tensors.items():
            self.columns[name].learn_axes(tensor, done.inputs)
        return done

    def _alone(self, single: Inputs) -> dict[str, Output]:
        """Return what a batch of one gives without its padding."""
        failure, runs, pads = None, [], single.kind.pads
        try:
            runs.append(self._run(single.stripped()))
        except Exception as error:
            # A model with a fixed number of steps runs only with its padding.
            if not (pads and is_refusal(error)):
                raise
            failure = error
        # Samples that come padded give a column of fixed shape, unless it is pooled or ragged.
        whole = {n for n, column in self.columns.items() if column.steps and not column.by_step}
        whole = whole if pads and single.prepadded else set()
        if failure or whole:
            runs.append(self._run(single))
        outputs = {}
        for name, column in self.columns.items():
            done = runs[-1 if name in whole else 0]
            if (rows := column.unpadded(tensor := done.tensors[name], done.inputs)) is None:
                raise SchemaError(
                    f"Column {name!r} got an output of shape {tuple(tensor.shape)} for a mask of "
                    f"{done.inputs.paddings[0].steps} steps, and the sample cannot be run without "
                    "its padding, so the padding cannot be told from the real steps. Cut or pool "
                    "the output in forward=, or leave the mask out to store every step."
                ) from failure
            outputs[name] = rows[0]
        return outputs

    def _expected(self, inputs: Inputs) -> Expected:
        """Run a few rows alone, if no batch like this one has been checked."""
        kind, amounts, expected = inputs.kind, inputs.padding_amounts(), Expected()
        if inputs.paddings and inputs.paddings[0].steps > 1 and not self._has_halved:
            # Half a row shows the axes of the steps, even if no row is padded yet.
            self._has_halved = True
            with trial(self._forward.model):
                self._run(inputs.row(amounts.index(min(amounts))).stripped(halved=True))
        # More padding can show an effect that a little hid in the rounding.
        if inputs.rows > 1 and (most := max(amounts)) > 2 * self._checked.get(kind, -1):
            self._checked[kind] = most
            for row in sorted({0, inputs.rows - 1, amounts.index(most)}):
                with leaving_no_trace(self._forward.model):
                    expected[row] = self._apart(inputs, row)
        return expected

    def _apart(self, inputs: Inputs, row: int) -> dict[str, Output]:
        """Return what a row gives without the others of its batch. No failure passes a check."""
        try:
            return self._alone(inputs.row(row))
        except Exception as error:
            if inputs.kind.pads or inputs.singles or not is_refusal(error):
                error.add_note(_FAILED_ALONE)
                raise
        # A model that calls `squeeze()` may fail on a batch of one.
        return self._among_copies(inputs, row, 2)

    def _among_copies(self, inputs: Inputs, row: int, count: int) -> dict[str, Output]:
        """Return what a row with no padding gives in a batch that holds only its copies."""
        done, place, outputs = self._run(inputs.repeated(row, count)), min(row, count - 1), {}
        for name, column in self.columns.items():
            rows = column.unpadded(done.tensors[name], done.inputs) or [Output(done.tensors[name])]
            outputs[name] = rows[0]._replace(tensor=rows[0].tensor[place : place + 1])
        return outputs

    def _agrees(self, name: str, rows: list[Output], inputs: Inputs, expected: Expected) -> bool:
        """Whether a column's rows agree with the single ones, or those prove nothing."""
        if not expected:
            return True
        batched = [rows[0].tensor[at] if len(rows) == 1 else rows[at].tensor[0] for at in expected]
        singles = [alone[name].tensor[0] for alone in expected.values()]
        if (agrees := agree(batched, singles, self.passes.tolerance)) or inputs.kind.pads:
            return agrees
        # A batch of one may get other kernels. A row's copies get the same as its batch did.
        if not inputs.singles and agree(batched, singles, across_kernels(self.passes.tolerance)):
            with leaving_no_trace(self._forward.model):
                copies = [self._among_copies(inputs, at, inputs.rows)[name] for at in expected]
            if agree(batched, [each.tensor[0] for each in copies], self.passes.tolerance):
                return True
        # A model that calls `squeeze()` mistakes the axes of a batch of one.
        reshaped = singles[0].shape != rows[0].tensor.shape[1:]
        if self.columns[name].squeezes and reshaped and inputs.has_tensors:
            return True
        # A random model disagrees with itself under another seed.
        with trial(self._forward.model, seed=1):
            again = self._alone(inputs.row(next(iter(expected))))[name].tensor[0]
            return not agree([again], singles[:1], self.passes.tolerance)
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
