"""Copies of a store's attrs that warn when they are changed, since the change would be lost."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from featurestore._errors import warn


def _warning(method: Callable[..., Any]) -> Any:
    def change(*arguments: Any, **keywords: Any) -> Any:
        warn(
            "store.attrs is a copy, so this does not change the store. To store attributes, "
            "call fst.update_attrs(path, {...}). For a copy to edit, use copy.deepcopy."
        )
        return method(*arguments, **keywords)

    return change


class _Attrs(dict[str, Any]):
    __setitem__, __delitem__ = _warning(dict.__setitem__), _warning(dict.__delitem__)
    __ior__, update = _warning(dict.__ior__), _warning(dict.update)
    pop, popitem = _warning(dict.pop), _warning(dict.popitem)
    clear, setdefault = _warning(dict.clear), _warning(dict.setdefault)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        # Attrs go into checkpoints, and `torch.load` builds no other mapping from a class's name.
        return OrderedDict, (), None, None, iter(self.items())


def warning_copy(value: Any) -> Any:
    """Return a deep copy of a JSON value. Lists stay plain, as `torch.load` takes no other kind."""
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    # PyYAML goes by the exact type.
    if (yaml := sys.modules.get("yaml")) is not None:
        for representer in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
            representer.add_representer(_Attrs, representer.represent_dict)
    return _Attrs({key: warning_copy(item) for key, item in value.items()})
