"""One call of `extract`: its rows, its fingerprint, and the provenance of its columns."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from featurestore._base.caching import cached_property
from featurestore._errors import warn
from featurestore._format.snapshot import Snapshot
from featurestore._sources.base import Batches
from featurestore._write import resume
from featurestore._write.options import WriteOptions
from featurestore.torch._extract.fingerprint import describe_dataset, describe_model, digest
from featurestore.torch._extract.forward import Forward, Passes
from featurestore.torch._extract.invariance import InvariantRunner
from featurestore.torch._extract.loading import Samples
from featurestore.torch._extract.model import Device, evaluating, unwrapped
from featurestore.torch._ranks import Ranks

# What made each column.
Provenance: TypeAlias = Mapping[str, Mapping[str, Any]]


@dataclass
class Job:
    forward: Forward
    samples: Samples
    device: Device
    options: WriteOptions
    ranks: Ranks
    # Closing it puts the model back as it was found.
    cleanup: contextlib.ExitStack
    # That of the feature columns, once a batch has been computed.
    provenance: Provenance = field(default_factory=dict)

    @cached_property
    def identity(self) -> str | None:
        """A digest of the model, dataset and functions. Stores hold it, so it never changes."""
        forward, samples = self.forward, self.samples
        if samples.rows is None:
            return None
        functions = forward.pool, forward.function, samples.collate.collate_fn
        recipe = [forward.layers, *functions, *([forward.kept] if forward.kept else [])]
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
        has_warned = False
        with contextlib.closing(self.samples.batches(rows)) as batches:
            for groups in batches:
                batch = self.runner(groups)
                self.provenance = self.provenance or self.describe_columns()
                if (cause := self.runner.why_slow) and not has_warned:
                    has_warned = True
                    warn(f"{cause} So such samples run one at a time, which is right but slower.")
                yield batch
                del batch

    def describe_columns(self) -> Provenance:
        """Return the provenance of each feature column. A batch must have run."""
        forward, passes = self.forward, self.runner.passes
        model = unwrapped(forward.model)
        names = (getattr(module, "name_or_path", None) for module in model.modules())
        checkpoint = next((name for name in names if name and isinstance(name, str)), None)
        records = {
            column: {
                "model": getattr(model, "original_name", type(model).__name__),
                "checkpoint": checkpoint,
                "layer": forward.layers.get(column),
                "forward": _name(forward.function),
                "pool": _name(forward.column(column).pool),
                "autocast": passes.autocast and str(passes.autocast).removeprefix("torch."),
                "device": None if passes.device.type == "cpu" else passes.device.type,
            }
            for column in self.runner.columns
        }
        return {c: {k: v for k, v in r.items() if v is not None} for c, r in records.items()}


def provenance_in(snapshot: Snapshot) -> Provenance:
    return {name: record for name in snapshot.by_name if (record := snapshot.provenance(name))}


def _name(how: object) -> str | None:
    if how is None or isinstance(how, str):
        return how
    return f"{getattr(how, '__name__', type(how).__name__).strip('<>')}()"
