"""An extraction, wherever it is stored: its rows, its identity, and what made each column."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from featurestore._base.caching import cached_property
from featurestore._errors import SourceError, warn
from featurestore._format.snapshot import Snapshot
from featurestore._sources.base import Batches
from featurestore.torch._extract.forward import Forward
from featurestore.torch._extract.identity import describe_dataset, describe_model, digest
from featurestore.torch._extract.model import unwrapped
from featurestore.torch._extract.runner import Runner
from featurestore.torch._extract.samples import Samples

# What made each column.
Provenance: TypeAlias = Mapping[str, Mapping[str, Any]]


class Extraction:
    def __init__(self, forward: Forward, samples: Samples, device: Any) -> None:
        self.forward, self.samples, self._device = forward, samples, device
        # None for an iterable dataset, which can only be read from its start.
        self.rows = samples.count
        if self.rows == 0:
            raise _empty()
        # That of the feature columns, once a batch has been computed.
        self.provenance: Provenance = {}
        self._prepared, self._has_warned = contextlib.ExitStack(), False

    @cached_property
    def identity(self) -> str | None:
        if self.rows is None:
            return None
        forward, samples = self.forward, self.samples
        recipe = forward.layers, forward.pool, forward.function, samples.collate_fn
        # An option that the first release lacked counts only when it is set.
        added = [samples.kept] if samples.kept else []
        model, dataset = describe_model(forward.model), describe_dataset(samples.dataset)
        return digest((model, dataset, (*recipe, *added)))

    @cached_property
    def runner(self) -> Runner:
        """The model is in eval mode, on its device and hooked from now until `close`."""
        return Runner(self._prepared.enter_context(self.forward.prepared(self._device)))

    def close(self) -> None:
        self._prepared.close()

    def batches(self, rows: Sequence[int] | None) -> Batches:
        """Compute these rows or, for None, those of an iterable dataset."""
        feed = None
        with contextlib.closing(self.samples.feeds(rows)) as feeds:
            for feed in feeds:
                batch = self.runner(feed)
                self.provenance = self.provenance or self.describe_columns()
                if (cause := self.runner.why_slow) and not self._has_warned:
                    self._has_warned = True
                    warn(f"{cause} So such samples run one at a time, which is right but slower.")
                yield batch
                del batch
        if feed is None and rows is None:
            raise _empty()

    def describe_columns(self) -> Provenance:
        """Say what makes each feature column. A batch must have run."""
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
                "pool": _name(forward.pool_of(column)),
                "autocast": passes.autocast and str(passes.autocast).removeprefix("torch."),
                "device": None if passes.device.type == "cpu" else passes.device.type,
            }
            for column in self.runner.names
        }
        return {c: {k: v for k, v in r.items() if v is not None} for c, r in records.items()}


def provenance_in(snapshot: Snapshot) -> Provenance:
    return {name: record for name in snapshot.by_name if (record := snapshot.provenance(name))}


def _name(how: Any) -> str | None:
    if how is None or isinstance(how, str):
        return how
    return f"{getattr(how, '__name__', type(how).__name__).strip('<>')}()"


def _empty() -> SourceError:
    return SourceError("The dataset has no samples, so there is nothing to extract.")
