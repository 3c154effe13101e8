"""The ranks of a distributed run, and the little that they need to tell each other."""

import collections
import datetime
import functools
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
_uses: collections.Counter[str] = collections.Counter()
# In torch 2.6, freeing a gloo group holds the GIL while it joins threads that may need the GIL to
# free their last tensors. So a group is kept until they are long idle.
_last_group: list[Any] = []


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_size() -> tuple[int, int] | None:
    """Return those of the process group or, if there is none yet, of torchrun's several ranks."""
    if has_group():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and (size := int(os.environ.get("WORLD_SIZE", "1"))) > 1:
        return int(os.environ["RANK"]), size
    return None


def can_agree() -> bool:
    """Whether `agree` has a way to reach the other ranks."""
    return has_group() or (rank_and_size() is not None and "MASTER_ADDR" in os.environ)


def agree(number: int, topic: str) -> int:
    """Return one rank's number on all ranks; in a process group, rank 0's.

    It travels through the key-value store at which the ranks met. NCCL would broadcast it through
    the current GPU, which is the same one on all ranks unless the program has set it.
    """
    if not has_group():
        # These ranks need not be in step, so none waits: the first to reach a topic decides.
        return int(_rendezvous()[0].compare_set(_new_key(topic), "", str(number)))
    if dist.get_backend() == "mpi":  # Its ranks meet without a store.
        dist.broadcast_object_list(numbers := [number], 0)
        return numbers[0]
    store, key = dist.distributed_c10d._get_default_store(), _new_key("number")
    store.set(f"{key}/{dist.get_rank()}", str(number))
    if not dist.get_rank():
        # Like any collective, so that a call on rank 0 alone is not matched with a later one.
        store.wait([f"{key}/{rank}" for rank in range(dist.get_world_size())])
    return int(store.get(f"{key}/0"))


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
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values


@contextmanager
def all_ranks() -> Iterator[Ranks]:
    """Yield all ranks of the process group or, if there is none yet, all that torchrun started.

    They talk over a gloo group of their own, so no GPU and no other group's timeout is involved.
    """
    if has_group() and dist.get_world_size() > 1:
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    elif not has_group() and rank_and_size() is not None:
        store, rank, size = _rendezvous()
        store = dist.PrefixStore(_new_key("group"), store)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        group = dist.group.WORLD
    else:
        yield Ranks()
        return
    _last_group[:] = [group]
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), group)
    except KeyboardInterrupt:
        # Its sockets must close, which is how the other ranks learn that this one has stopped.
        _last_group.clear()
        raise
    finally:
        dist.destroy_process_group(group)


def _new_key(topic: str) -> str:
    """Return a key that is the same on all ranks. torchrun's store outlives their restarts."""
    _uses[topic] += 1
    return f"featurestore/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{topic}/{_uses[topic]}"


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://"))  # type: ignore[attr-defined, no-any-return]
