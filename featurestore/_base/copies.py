"""A store's attrs as a dict that refuses changes, since those would not reach the store."""

import copy
import sys
from collections import OrderedDict
from typing import Any, NoReturn

from featurestore._errors import ArgumentTypeError


class _Attrs(dict[str, Any]):
    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ArgumentTypeError(
            "store.attrs cannot be changed. To store attributes, call fst.update_attrs(path, "
            "{...}). For a dict to edit, use copy.deepcopy(store.attrs)."
        )

    __setitem__ = __delitem__ = __ior__ = update = pop = popitem = clear = setdefault = _refuse

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        # Attrs go into checkpoints, and `torch.load` builds no other mapping from a class's name.
        return OrderedDict, (), None, None, iter(self.items())


def read_only_copy(value: Any) -> Any:
    """Return a deep copy of a JSON value. Lists stay plain, as `torch.load` takes no other kind."""
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    # PyYAML goes by the exact type.
    if (yaml := sys.modules.get("yaml")) is not None:
        for representer in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
            representer.add_representer(_Attrs, representer.represent_dict)
    return _Attrs({key: read_only_copy(item) for key, item in value.items()})
