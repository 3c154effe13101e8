"""Errors that reach another process with their own class and message."""

import pickle
from contextlib import suppress
from typing import Any

from featurestore._errors import FeatureStoreError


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
