"""`cached_property`, safe to use in a process that may fork."""

import contextlib
import functools
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Without Python 3.11's class-wide lock, which a child could inherit while it is held."""

        def __init__(self, func):
            super().__init__(func)
            self.lock = contextlib.nullcontext()


__all__ = ["cached_property"]
