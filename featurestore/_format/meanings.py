"""Whether two sets of rows mean the same: their features, classes, units and model."""

from collections.abc import Mapping, Sequence
from typing import Any

from featurestore._errors import SchemaError

# The attributes that say what values stand for. A whole file's "names" may be those of its rows.
FILE_MEANINGS = ("units", "classes", "class_names", "label_names")
MEANINGS = ("names", "unit", "flag_meanings", *FILE_MEANINGS)

# In a provenance record, the key of the model of a column that also has rows of unknown origin.
_PARTLY = "partly"
# The keys of a model's record that are for people. Those of digests are "weights" and `CODE`.
_NAMES = ("model", "checkpoint", "layer", "forward", "pool")
# This and Python's version are the key of a digest of `forward` and `pool`, which is of bytecode.
CODE = "code "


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


def model_record(provenance: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return what a column's provenance says of the model that made some or all of its rows."""
    record = (provenance or {}).get(_PARTLY, provenance) or {}
    if "model" not in record:
        return {}
    keys = (*_NAMES, "weights", "device", "autocast")
    return {key: value for key, value in record.items() if key in keys or key.startswith(CODE)}


def joined_provenance(
    ours: Mapping[str, Any] | None, theirs: Mapping[str, Any] | None, column: str, where: str
) -> dict[str, Any] | None:
    """Return the provenance of a column that has the rows of both, or refuse two models.

    Rows of unknown origin go with any model. The feature names are those of `ours`.
    """
    ours, theirs = ours or {}, theirs or {}
    a, b = model_record(ours), model_record(theirs)
    if a and b and (difference := _model_difference(a, b)):
        raise SchemaError(
            f"{where} have features of different models in column {column!r}: {difference}. Such "
            "rows cannot be compared, so nothing was joined. Keep each model's features in a store "
            "or column of its own. If they are the same after all, write one side as plain values, "
            'as with fst.write(path, other.batches(1024), mode="a").'
        )
    # A resumed append checks its autocast against the record, which therefore has the latest.
    model = {key: value for key, value in a.items() if key != "autocast" or not b} | b
    if model and not ("model" in ours and "model" in theirs):
        model = {_PARTLY: model}
    # "job" says that one extraction made the whole column.
    rest = {key: value for key, value in ours.items() if key not in (*a, _PARTLY, "job")}
    return rest | model or None


def _model_difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> str | None:
    """Digests decide where both records have them. Those of release 0.2 have only names."""
    code = [key for key in a if key.startswith(CODE) and key in b]
    keys = ["model", "layer", *([] if code else ["forward", "pool"])]
    has_weights = "weights" in a and "weights" in b
    if not has_weights and "checkpoint" in a and "checkpoint" in b:
        keys.append("checkpoint")
    for key in keys:
        if a.get(key) != b.get(key):
            return f"the {key} is {a.get(key)!r:.80} in one and {b.get(key)!r:.80} in the other"
    if has_weights and a["weights"] != b["weights"]:
        return f"each is a {a['model']!s:.80}, with other weights (seed any drawn at load) or parts"
    if any(a[key] != b[key] for key in code):
        return "pool or forward differs in its code, or in a value that it reads"
    return None
