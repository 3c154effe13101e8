"""Dates and durations, from however Python, pandas and NumPy spell them."""

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np

from featurestore._base.optional import is_instance
from featurestore._base.rows import Array

TIME_OBJECTS = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)
# NumPy 2.5 deprecates a NaT that has no unit.
_NAT = np.datetime64("NaT", "us")


class TimeError(ValueError):
    """Dates or durations cannot be converted. The text is a clause that names the cause."""


def times_of(items: Sequence[Any]) -> Array:
    """Return `TIME_OBJECTS` as one array, in the finest of their units."""
    scalars = list(map(_scalar, items))
    known = [scalar for scalar in scalars if not np.isnat(scalar)] or scalars
    if len({scalar.dtype.kind for scalar in known}) > 1:
        raise TimeError("dates are mixed with durations")
    try:
        dtype = np.result_type(*{scalar.dtype for scalar in known})
    except (TypeError, OverflowError):
        raise TimeError("no unit suits all of them") from None
    times = np.full(len(scalars), "NaT", dtype)
    for unit in {scalar.dtype for scalar in known}:
        places = [n for n, s in enumerate(scalars) if s.dtype == unit and not np.isnat(s)]
        times[places] = in_unit(np.array([scalars[place] for place in places], unit), dtype)
    return times


def _scalar(item: Any) -> Any:
    if isinstance(item, np.generic):
        return item
    if item != item:  # pandas' NaT, which stands for durations too.
        return _NAT
    if getattr(item, "tzinfo", None) is not None:
        raise TimeError(f"{item} has a time zone, which datetime64 would drop")
    # Through the standard library's classes, pandas' would lose their nanoseconds.
    if is_instance(item, "pandas", "Timestamp") or is_instance(item, "pandas", "Timedelta"):
        return item.to_numpy()
    return np.datetime64(item) if isinstance(item, datetime.date) else np.timedelta64(item)


def in_unit(times: Array, dtype: np.dtype[Any]) -> Array:
    """Return times in another unit. NumPy alone would round them, or let them wrap around."""
    known = ~np.isnat(times)
    if times.dtype == dtype or not known.any():
        return times if times.dtype == dtype else np.full(times.shape, "NaT", dtype)
    try:
        cast = times.astype(dtype, casting="same_kind")
        lost = known & (cast.astype(times.dtype) != times)
    except (TypeError, OverflowError):
        lost = known
    if lost.any():
        raise TimeError(f"{dtype} cannot hold {times[lost][0]} exactly")
    return cast


def comparable(values: Any, dtype: np.dtype[Any]) -> Array:
    """Return values to compare with a column of times. Text is read as ISO 8601 dates."""
    times = np.asarray(values)
    if times.size and times.dtype.kind != dtype.kind:
        times = _parsed(times.ravel().tolist(), dtype).reshape(times.shape)
    try:
        return in_unit(times, dtype) if times.size else times.astype(dtype)
    except TimeError:
        # NumPy compares in the finer unit, where a value that is out of range would wrap around.
        if np.can_cast(times.dtype, dtype):
            raise
        return times


def _date(text: str) -> np.datetime64:
    return _NAT if text.lower() in ("", "nat") else np.datetime64(text)


def _parsed(items: list[Any], dtype: np.dtype[Any]) -> Array:
    try:
        items = [_date(item) if isinstance(item, str) else item for item in items]
    except ValueError as error:
        raise TimeError(f"text must be a date such as '2024-05-17T09:30' ({error})") from None
    if all(isinstance(item, TIME_OBJECTS) for item in items):
        times = times_of(items)
        if times.dtype.kind == dtype.kind or np.isnat(times).all():
            return times
    raise TimeError(f"{items[0]!r:.60} is not of that type")
