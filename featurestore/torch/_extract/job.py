"""One call of `extract`: its rows, its fingerprint, and the provenance of its columns."""

import contextlib
import sys
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import nn

from featurestore._base.caching import cached_property
from featurestore._errors import warn
from featurestore._format.meanings import CODE, joined_provenance
from featurestore._format.snapshot import Snapshot
from featurestore._sources.base import Batches
from featurestore._write import resume
from featurestore._write.options import WriteOptions
from featurestore.torch._extract.collate import Group
from featurestore.torch._extract.fingerprint import (
    Weights,
    describe_dataset,
    describe_model,
    digest,
)
from featurestore.torch._extract.forward import Forward, Passes
from featurestore.torch._extract.invariance import InvariantRunner
from featurestore.torch._extract.loading import Samples
from featurestore.torch._extract.model import Device, class_name, evaluating, unwrapped
from featurestore.torch._ranks import Ranks

# What made each column.
Provenance: TypeAlias = Mapping[str, Mapping[str, Any]]

_CODE = f"{CODE}{sys.version_info.major}.{sys.version_info.minor}"


@dataclass
class Job:
    forward: Forward
    samples: Samples
    device: Device
    options: WriteOptions
    ranks: Ranks
    # Closing it puts the model back as it was found.
    cleanup: contextlib.ExitStack
    # The store that the rows are appended to, if any.
    base: Snapshot | None = None
    # That of the feature columns, once a batch has been computed.
    provenance: Provenance = field(default_factory=dict)

    @cached_property
    def identity(self) -> str | None:
        """A digest of the model, dataset and functions. Stores hold it, so it never changes."""
        forward, samples = self.forward, self.samples
        if samples.rows is None:
            return None
        functions = forward.pool, forward.function, samples.collate.collate_fn
        recipe: list[Any] = [forward.layers, *functions, *([forward.kept] if forward.kept else [])]
        recipe += [] if samples.collate.x is None else [{"x": samples.collate.x}]
        recipe += [] if samples.order is None else [samples.order]
        return digest((describe_model(forward.model), describe_dataset(samples.dataset), recipe))

    @property
    def fingerprint(self) -> str | None:
        return resume.fingerprint(self.identity, self.options)

    @cached_property
    def runner(self) -> InvariantRunner:
        """First use puts the model in eval mode on its device, and registers the hooks."""
        device = self.cleanup.enter_context(evaluating(self.forward.model, self.device))
        return InvariantRunner(Passes(self.forward, device, self.cleanup))

    def batches(self, rows: range | None) -> Batches:
        """Compute these rows or, for None, those of an iterable dataset."""
        return self.computed(self.samples.batches(rows))

    def computed(self, batches: Generator[list[Group], None, None]) -> Batches:
        has_warned = False
        with contextlib.closing(batches):
            for groups in batches:
                batch = self.runner(groups)
                if not self.provenance:
                    self.provenance = self.describe_columns()
                    self.check_appendable(self.provenance)
                if (cause := self.runner.why_slow) and not has_warned:
                    has_warned = True
                    warn(f"{cause} So such samples run one at a time, which is right but slower.")
                yield batch
                del batch

    def check_appendable(self, new: Provenance) -> None:
        """Refuse to add another model's rows to `base`, before the rest are computed."""
        if (base := self.base) is not None and base.rows:
            where = f"{base.location} and this extraction"
            for name in filter(base.by_name.__contains__, new):
                joined_provenance(base.provenance(name), new[name], name, where)

    def describe_columns(self) -> Provenance:
        """Return the provenance of each feature column. A batch must have run."""
        passes = self.runner.passes
        how = {
            "autocast": passes.autocast and str(passes.autocast).removeprefix("torch."),
            "device": None if passes.device.type == "cpu" else passes.device.type,
        }
        return {
            column: self.describe(column, passes.called_before.get(column, ())) | _given(how)
            for column in self.runner.columns
        }

    def describe(self, column: str, called: Collection[nn.Module] = ()) -> dict[str, Any]:
        """Return the part of a column's provenance that no device or dataset changes."""
        forward, model = self.forward, unwrapped(self.forward.model)
        names = (getattr(module, "name_or_path", None) for module in model.modules())
        pool = forward.column(column).pool
        has_code = forward.function or callable(pool)
        record = {
            "model": class_name(model),
            "checkpoint": next((name for name in names if name and isinstance(name, str)), None),
            "layer": forward.layers.get(column),
            "forward": _name(forward.function),
            "pool": _name(pool),
            "weights": self._weights.digest(forward.unused(column, called)),
            _CODE: digest((forward.function, pool))[:32] if has_code else None,
        }
        return _given(record)

    @cached_property
    def _weights(self) -> Weights:
        return Weights(unwrapped(self.forward.model))


def provenance_in(snapshot: Snapshot) -> Provenance:
    return {name: record for name in snapshot.by_name if (record := snapshot.provenance(name))}


def _given(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value is not None}


def _name(how: object) -> str | None:
    if how is None or isinstance(how, str):
        return how
    return f"{getattr(how, '__name__', type(how).__name__).strip('<>')}()"
