"""Columns that are kept in the names of folders, as in `y=0/part.parquet`."""

import contextlib
import os
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, Self

from featurestore._sources import formats
from featurestore._sources.formats import parquet
from featurestore._sources.paths import folder_of
from featurestore._sources.problems import blaming

_NULL = "__HIVE_DEFAULT_PARTITION__"
# No leading zeros: 007 is a name.
_WHOLE = re.compile(r"0|-?[1-9][0-9]*")


class Partitions:
    """Arrow scalars by column, for the files in each folder."""

    def __init__(self, by_folder: Mapping[str, Mapping[str, Any]]) -> None:
        self._by_folder = by_folder

    @classmethod
    def find(cls, patterns: Sequence[Any], paths: Sequence[str]) -> Self | None:
        """Only folders count that `patterns` leave open: `lr=0.1/*.parquet` has no column `lr`."""
        if "=" not in os.path.dirname(paths[0]):
            return None
        with blaming(paths[0]):
            if not formats.is_parquet(paths[0]):
                return None
            with parquet.opened(paths[0], {}) as table:
                pandas = table.schema.pandas_metadata or {}
        saved = {
            own["name"]: "unicode" if own["numpy_type"].startswith("str") else own["pandas_type"]
            for own in pandas.get("columns", ())
        }
        root = os.path.commonpath([os.path.normpath(folder_of(own)) for own in patterns])
        texts = {folder: _keys(folder, root) for folder in set(map(os.path.dirname, paths))}
        scalars = {}
        for name in {name for keys in texts.values() for name in keys}:
            found = list({keys[name] for keys in texts.values() if name in keys})
            scalars[name] = dict(zip(found, _typed(found, saved.get(name, "")), strict=True))
        return cls(
            {
                folder: {name: scalars[name][text] for name, text in keys.items()}
                for folder, keys in texts.items()
            }
        )

    def of(self, path: str) -> Mapping[str, Any]:
        return self._by_folder[os.path.dirname(path)]


def _keys(folder: str, root: str) -> dict[str, str]:
    names = (name.partition("=") for name in os.path.relpath(folder, root).split(os.sep))
    unquote = urllib.parse.unquote
    return {unquote(key): unquote(value) for key, sign, value in names if key and sign}


def _typed(texts: Sequence[str], saved: str) -> Any:
    """Return the values in the type that pandas saved, or else in one that loses nothing."""
    import pyarrow

    values = pyarrow.array([None if text == _NULL else text for text in texts], "string")
    given = [text for text in texts if text != _NULL]
    kinds = []
    if re.fullmatch(r"bool|u?int[0-9]+|float(32|64)", saved):
        kinds = [saved]
    elif saved != "unicode":
        if all(map(_WHOLE.fullmatch, given)):
            kinds = ["int64", "uint64"]
        elif all(text.lower() in ("true", "false") for text in given):
            kinds = ["bool"]
        elif all(map(_is_float, given)):
            kinds = ["float64"]
    for kind in kinds:
        with contextlib.suppress(pyarrow.ArrowInvalid):
            return values.cast(kind)
    return values


def _is_float(text: str) -> bool:
    """Whether a float is written just so. 1.10 is not, and may be a version."""
    try:
        return text in (repr(float(text)), repr(float(text)).removesuffix(".0"))
    except ValueError:
        return False
