"""The order in which people number their files."""

import os
import re
from typing import Any

_NUMBER = re.compile(r"([0-9]+)")


def natural_order(path: str) -> tuple[list[list[Any]], str]:
    """A sort key that puts `tensor_2.pt` before `tensor_10.pt`."""
    names = [_NUMBER.split(name) for name in path.split(os.sep)]
    return [[int(p) if i % 2 else p for i, p in enumerate(name)] for name in names], path
