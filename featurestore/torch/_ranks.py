"""The ranks of a distributed run, and the little that they need to tell each other."""

import datetime
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from featurestore.torch._portable import portable

T = TypeVar("T")

# A rank that finishes early waits for the slowest, which may take far longer than torch allows.
_PATIENCE = datetime.timedelta(days=14)
_meetings = itertools.count()


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass
class Ranks:
    """The default is one rank alone, which needs no process group."""

    rank: int = 0
    size: int = 1
    group: Any = None
    # Whether the last `gather` raised, which it does on all ranks at once.
    failed: bool = False

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and return all results. If any fails, every rank raises."""
        if self.size == 1:
            return [work()]
        self.failed = True
        try:
            outcome = work(), None
        except Exception as error:
            self._exchange((None, portable(error)))
            raise
        outcomes = self._exchange(outcome)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                failure.add_note(f"This was raised on rank {rank}.")
                raise failure
        self.failed = False
        return [result for result, _ in outcomes]

    def _exchange(self, value: Any) -> list[Any]:
        found: list[Any] = [None] * self.size
        dist.all_exchange_object(found, value, group=self.group)
        return found


@contextmanager
def all_ranks() -> Iterator[Ranks]:
    """Yield all ranks of the process group or, if there is none yet, all that torchrun started.

    They talk over a gloo group of their own, so no GPU and no other group's timeout is involved.
    """
    if has_group() and dist.get_world_size() > 1:
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    elif not has_group() and "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        store, rank, size = _rendezvous()
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        prefix = f"featurestore/{restart}/{next(_meetings)}"
        store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        group = None
    else:
        yield Ranks()
        return
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://"))  # type: ignore[attr-defined, no-any-return]
