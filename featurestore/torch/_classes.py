"""Labels as codes, and the check that the loaders and Datasets of a program agree on them."""

import contextlib
import gc
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Array, Indices
from featurestore._errors import ArgumentError, ArgumentTypeError, SchemaError
from featurestore._plan.view import View
from featurestore._read.labels import find_classes, is_missing

_TIMES = np.datetime64, np.timedelta64


@dataclass(eq=False)
class Encoder:
    """Gives each label of a column its place among `classes`."""

    name: str
    location: str
    classes: list[Any]
    # By the label as `tolist` gives it.
    codes: dict[Any, int]
    # The same, sorted, for a binary search of many numbers at once.
    table: tuple[Array, Indices] | None
    # Why the codes cannot be trusted, or "" if they can. None until the first use.
    conflict: str | None

    @classmethod
    def of(cls, views: Sequence[View], name: str, given: Any, memory: int, option: str) -> Self:
        """Take the given classes, or else find them. `option` is how they are given, with `...`."""
        location, dtype = views[0].location, views[0].spec(name).dtype
        if given is None:
            classes = _as_list(find_classes(views, name, memory, option))
        else:
            classes = _checked(given, f"{location}: the classes of {name!r}")
        labels = np.array(classes, dtype).tolist() if dtype.kind in "mM" else classes
        codes = {label: code for code, label in enumerate(labels) if not is_missing(label)}
        conflict = None if given is None else ""
        encoder = cls(name, location, classes, codes, _table(codes, dtype), conflict)
        if given is None:
            _INFERRED[id(encoder)] = encoder
        return encoder

    def __getstate__(self) -> dict[str, Any]:
        """A worker cannot see its parent's other encoders, so a copy takes the verdict along."""
        return vars(self) | {"conflict": self._verdict()}

    def check(self) -> None:
        """At the first use, refuse codes that another live encoder contradicts."""
        if conflict := self._verdict():
            # A traceback keeps this one alive, and it must not stand in the way of the cure.
            _INFERRED.pop(id(self), None)
            raise SchemaError(conflict)
        if self.conflict is None:
            self.conflict, _INFERRED[id(self)] = "", self

    def encode(self, values: Array) -> Indices:
        self.check()
        if self.table and values.ndim:
            labels, codes = self.table
            places = labels[:-1].searchsorted(values)
            if labels[places].tobytes() == values.tobytes():
                return codes[places]
        try:
            listed = [self.codes[label] for label in values.ravel().tolist()]
        except KeyError as error:
            raise label_error(self.location, self.name, error.args[0], self.classes) from None
        return np.array(listed, np.int64).reshape(values.shape)

    def _verdict(self) -> str:
        if self.conflict is not None:
            return self.conflict
        if not self._find_conflict():
            return ""
        gc.collect()  # The other may have been dropped, and be held only by a reference cycle.
        return self._find_conflict()

    def _find_conflict(self) -> str:
        # Unlike `values`, this is safe while another thread adds one.
        for reference in _INFERRED.valuerefs():
            if (other := reference()) is None or other.name != self.name:
                continue
            fewer, more = sorted((self, other), key=lambda encoder: len(encoder.codes))
            if not fewer.codes.keys() < more.codes.keys():
                continue
            if moved := [item for item, code in fewer.codes.items() if code != more.codes[item]]:
                lacking = [label for label in more.codes if label not in fewer.codes]
                return (
                    f"Two loaders or Datasets disagree on the codes of {self.name!r}: "
                    f"{moved[0]!r} is {more.codes[moved[0]]} in {more.location}, but "
                    f"{fewer.codes[moved[0]]} in {fewer.location}, which lacks {listing(lacking)}. "
                    "Give the one for testing the classes of the one for training, as in "
                    "encode=train_loader.classes, or vocab=dls.vocab for fastai. If they serve "
                    f"different models, give one its own, as in encode={{{self.name!r}: classes}}."
                )
        return ""


# The live encoders that found their own classes, by id. Copies are not among them.
_INFERRED: weakref.WeakValueDictionary[int, Encoder] = weakref.WeakValueDictionary()


def label_error(location: str, name: str, label: Any, classes: Iterable[Any]) -> SchemaError:
    if is_missing(label):
        return missing_error(location, name, label, "which is no class")
    return SchemaError(
        f"{location}: in column {name!r}, the label {label!r} is not one of the classes, "
        f"{listing(classes)}. Add it at their end, or leave its rows out with "
        f"store.filter(store[{name!r}].isin(classes))."
    )


def missing_error(location: str, name: str, value: Any, reason: str) -> SchemaError:
    column = f"store[{name!r}]"
    mask = f"{column} != {value!r}" if isinstance(value, str | bytes) else f"np.isfinite({column})"
    return SchemaError(
        f"{location}: column {name!r} holds {'NaT' if value is None else repr(value)}, {reason}. "
        f"Leave out the rows with a missing value, as in store.filter({mask}), or fill them in."
    )


def _table(codes: dict[Any, int], dtype: np.dtype[Any]) -> tuple[Array, Indices] | None:
    """Return None for text, and for classes that the column's dtype cannot hold exactly."""
    with contextlib.suppress(OverflowError, TypeError, ValueError), np.errstate(over="ignore"):
        if codes and not dtype.hasobject:
            labels = np.array(list(codes), dtype)
            if labels.tolist() == list(codes):
                return np.sort(labels), np.array(list(codes.values()), np.int64)[labels.argsort()]
    return None


def _as_list(labels: Iterable[Any]) -> list[Any]:
    """Return Python's own values, which JSON and `torch.load` take. Dates would lose their unit."""
    return [
        label.tolist() if hasattr(label, "tolist") and not isinstance(label, _TIMES) else label
        for label in labels
    ]


def _checked(given: Any, subject: str) -> list[Any]:
    unordered = isinstance(given, str | bytes | Set | Mapping)
    try:
        counts = None if unordered else Counter(_as_list(given))
    except TypeError:
        counts = None
    if counts is None:
        raise ArgumentTypeError(
            f"{subject} must be a list of labels in the order of their codes, not {given!r:.80}."
        )
    if repeated := [label for label, count in counts.items() if count > 1]:
        raise ArgumentError(f"{subject} hold {listing(repeated)} more than once.")
    return list(counts)
