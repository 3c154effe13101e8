"""Copies of a store's attrs that warn when they are changed, since the change would be lost."""

from collections.abc import Callable
from typing import Any

from featurestore._errors import warn

_CHANGES = (
    *("__setitem__", "__delitem__", "__ior__", "__iadd__", "__imul__", "append", "clear", "extend"),
    *("insert", "pop", "popitem", "remove", "reverse", "setdefault", "sort", "update"),
)


def _warning_subclass(kind: type) -> type:
    def warning(method: Callable[..., Any]) -> Callable[..., Any]:
        def change(*arguments: Any, **keywords: Any) -> Any:
            warn(
                "store.attrs is a copy, so this does not change the store. To store attributes, "
                "call fst.update_attrs(path, {...}). For a copy to edit, use copy.deepcopy."
            )
            return method(*arguments, **keywords)

        return change

    methods = {name: warning(getattr(kind, name)) for name in _CHANGES if hasattr(kind, name)}
    # Pickles and copies are of the plain type.
    return type(
        kind.__name__, (kind,), methods | {"__reduce__": lambda self: (kind, (kind(self),))}
    )


_Dict, _List = _warning_subclass(dict), _warning_subclass(list)


def warning_copy(value: Any) -> Any:
    """Return a deep copy of a JSON value."""
    if isinstance(value, dict):
        return _Dict({key: warning_copy(item) for key, item in value.items()})
    return _List(map(warning_copy, value)) if isinstance(value, list) else value
