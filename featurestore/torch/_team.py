"""The ranks of a distributed run, and the little that they need to tell each other."""

import datetime
import functools
import itertools
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from featurestore._errors import FeatureStoreError

T = TypeVar("T")

# A rank that finishes early waits for the slowest, which may take far longer than torch allows.
_PATIENCE = datetime.timedelta(days=14)
_meetings = itertools.count()


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass
class Team:
    """The default is a team of one, which needs no process group."""

    rank: int = 0
    size: int = 1
    group: Any = None
    # Whether the last `share` raised, which it does on all ranks at once.
    failed: bool = False

    def share(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and return all results. If any fails, every rank raises."""
        if self.size == 1:
            return [work()]
        self.failed = True
        try:
            outcome = work(), None
        except Exception as error:
            self._gather((None, portable(error)))
            raise
        outcomes = self._gather(outcome)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                failure.add_note(f"This was raised on rank {rank}.")
                raise failure
        self.failed = False
        return [result for result, _ in outcomes]

    def _gather(self, value: Any) -> list[Any]:
        found: list[Any] = [None] * self.size
        dist.all_gather_object(found, value, group=self.group)
        return found


@contextmanager
def whole_team() -> Iterator[Team]:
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
        yield Team()
        return
    try:
        yield Team(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://"))  # type: ignore[attr-defined, no-any-return]


def portable(error: BaseException) -> BaseException:
    """Return something that unpickles as an error of the same class, with the same message."""
    with suppress(Exception):
        copy: BaseException = pickle.loads(pickle.dumps(error))
        if type(copy) is type(error) and str(copy) == str(error):
            return copy
    # Pickle cannot name a local class, and calls a constructor with arguments it may not take.
    kind = type(error)
    parts: tuple[Any, Any] = (str(error),), {}
    with suppress(Exception):
        parts = pickle.loads(pickle.dumps((error.args, vars(error))))
    return _Described(kind.__module__, kind.__qualname__, id(kind), str(error), *parts)


class _ForeignError(FeatureStoreError, RuntimeError):
    """Stands for an error whose class this process does not have."""


class _Described(Exception):
    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, self.args, vars(self)


def _rebuilt(
    module: str, name: str, address: int, message: str, args: Any, attributes: Any
) -> BaseException:
    kinds: list[type[BaseException]] = [BaseException]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    module = module.replace("__mp_main__", "__main__")
    named = [kind for kind in kinds if (kind.__module__, kind.__qualname__) == (module, name)]
    with suppress(Exception):
        # After a fork, the address tells apart classes that were defined more than once.
        kind = max(reversed(named), key=lambda kind: id(kind) == address)
        error = kind.__new__(kind)
        error.args = args
        vars(error).update(attributes)
        if str(error) == message:
            return error
    return _ForeignError(f"{name}: {message}")
