"""Several workers on an IterableDataset. Each yields all of it, unless it takes a share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterDataPipe
from torch.utils.data._utils import worker as torch_worker

from featurestore._errors import SourceError
from featurestore.torch._extract.collate import Feed
from featurestore.torch._extract.identity import digest
from featurestore.torch._seeds import seeded


class Marked(NamedTuple):
    """A worker's batch. Its first comes with a digest, and whether the worker may have a share."""

    worker: int
    feed: Feed
    first: tuple[str, bool] | None


class _WatchedInfo:
    """Stands in for torch's `WorkerInfo`, to learn whether a dataset asks which worker it is in."""

    def __init__(self, info: Any) -> None:
        self._info, self.was_asked = info, False

    def __getattr__(self, name: str) -> Any:
        self.was_asked |= name == "id"
        return getattr(self._info, name)


class Worker:
    """`start` and `collate` run in each of a DataLoader's workers."""

    def __init__(self, collate: Callable[[Any], Feed], init: Callable[[int], None] | None) -> None:
        self._collate, self._init = collate, init

    def start(self, number: int) -> None:
        self._number, self._info = number, _WatchedInfo(torch_worker.get_worker_info())
        vars(torch_worker)["_worker_info"] = self._info
        # torch has already told a DataPipe its share.
        self._info.was_asked = isinstance(self._info.dataset, IterDataPipe)
        if self._init is not None:
            self._init(number)
        # Workers that read the same samples then make the same first batch, even if augmented.
        self._same_seed: contextlib.ExitStack | None = contextlib.ExitStack()
        self._same_seed.enter_context(seeded("first batch"))

    def collate(self, samples: list[Any]) -> Marked:
        feed = self._collate(samples)
        if self._same_seed is None:
            return Marked(self._number, feed, None)
        self._same_seed.close()
        self._same_seed = None
        contents = digest([(inputs.values, columns) for inputs, columns in feed.groups])
        return Marked(self._number, feed, (contents, self._info.was_asked or bool(self._init)))


def each_once(batches: Iterable[Marked]) -> Iterator[Feed]:
    """Leave out the workers that repeat the first, and refuse what could be either."""
    firsts: set[str] = set()
    repeating: set[int] = set()
    for worker, feed, first in batches:
        if first is not None and firsts:
            contents, may_share = first
            if (contents in firsts) == may_share:
                raise SourceError(
                    "The workers of this IterableDataset "
                    + ("began with the same samples" if may_share else "take no share of it")
                    + ", so its rows could be stored more than once. Pass num_workers=1, or have "
                    "it yield only the share of torch.utils.data.get_worker_info().id."
                )
            if not may_share:
                repeating.add(worker)
        if first is not None:
            firsts.add(first[0])
        if worker not in repeating:
            yield feed
