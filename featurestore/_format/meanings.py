"""Whether the values of two sets of rows mean the same: their features, classes and units."""

from collections.abc import Mapping, Sequence
from typing import Any

from featurestore._errors import SchemaError

# The attributes that say what values stand for. A whole file's "names" may be those of its rows.
FILE_MEANINGS = ("units", "classes", "class_names", "label_names")
MEANINGS = ("names", "unit", "flag_meanings", *FILE_MEANINGS)


def are_numbered(features: Sequence[str]) -> bool:
    """Whether features have the names that pandas gives to those that have none."""
    return all(name == str(place) for place, name in enumerate(features))


def feature_difference(ours: Sequence[str], theirs: Sequence[str]) -> tuple[str, str] | None:
    """Return the first pair of names that forbids matching two lists of features by position."""
    if (are_numbered(ours) or are_numbered(theirs)) and set(ours).isdisjoint(theirs):
        return None
    return next(((a, b) for a, b in zip(ours, theirs, strict=True) if a != b), None)


def check_meanings(ours: Mapping[str, Any], theirs: Mapping[str, Any], where: str) -> None:
    """Refuse to join rows whose attrs give a column's values other class names or units."""
    for column in ours.keys() & theirs.keys():
        a, b = ours[column], theirs[column]
        for key in MEANINGS if isinstance(a, dict) and isinstance(b, dict) else ():
            if key in a and key in b and a[key] != b[key]:
                raise SchemaError(
                    f"{where} give column {column!r} other {key}, {a[key]!r:.80} and "
                    f"{b[key]!r:.80}, so equal values would not mean the same. Convert the values "
                    "of one; or, if they do mean the same, correct its attrs with fst.update_attrs."
                )
