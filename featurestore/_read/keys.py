"""Finding rows by the values of a key column."""

import hashlib
from collections.abc import Generator, Iterator, Set
from contextlib import closing
from typing import Any

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Array, Indices, dense
from featurestore._errors import MissingKeyError, SchemaError
from featurestore._format.schema import ArraySpec
from featurestore._format.times import TimeError, comparable
from featurestore._plan.budget import scan_batch_bytes, source_memory
from featurestore._plan.view import View, index_array
from featurestore._read.labels import check_labels
from featurestore._read.rows import read
from featurestore._read.scan import scan_values

# Stands for a text where there are too many to hold. The odds that any two of a billion texts have
# the same 96 bits are one in 10^11.
_DIGEST = np.dtype("S12")
# What a key takes in a dict, beyond its own bytes.
_ENTRY_BYTES = 150
_BLOCK_ROWS = 1 << 16


def key_array(keys: Any) -> Array:
    """Return a user's keys as a flat array, with each exactly as it was given."""
    # NumPy would find one dtype for a list, which rounds integers and spells numbers among text.
    keys = list(keys) if isinstance(keys, Set) else keys
    if isinstance(keys, str | bytes | list | tuple):
        objects = np.array(keys, object).ravel()
        plain = (isinstance(key, str | bytes | int | float | np.number) for key in objects)
        if all(plain) and not any(isinstance(key, np.timedelta64) for key in objects):
            return objects
    return np.atleast_1d(index_array(keys)).ravel()


def locate(
    view: View, column: str, keys: Array, memory: int, *, where: str, if_repeated: str = ""
) -> Indices:
    """Return the position of the one row that holds each key. Messages start with `where`."""
    positions = find(view, column, keys, memory, where=where, if_repeated=if_repeated)
    if (absent := positions < 0).any():
        raise absent_error(where, column, keys[absent])
    return positions


def find(
    view: View, column: str, keys: Array, memory: int, *, where: str, if_repeated: str = ""
) -> Indices:
    """Like `locate`, but a key that no row holds gives -1."""
    check_labels(view, column, "a key")
    if not len(keys):
        return np.empty(0, np.int64)
    cast, exact = cast_exactly(_of_its_kind(view, column, keys, where), view.spec(column).dtype)
    wanted, inverse = np.unique(cast, return_inverse=True)
    positions, counts = np.zeros(len(wanted), np.int64), np.zeros(len(wanted), np.int64)
    with closing(_look_up(view, column, wanted, memory)) as blocks:
        for start, places in blocks:
            hits = np.flatnonzero(places >= 0)
            positions[places[hits]] = hits + start
            np.add.at(counts, places[hits], 1)
    absent = (counts[inverse] == 0) | ~exact
    if (repeated := (counts[inverse] > 1) & ~absent).any():
        raise duplicates_error(where, column, np.unique(cast[repeated]), if_repeated)
    return np.where(absent, -1, positions[inverse])


def match(view: View, keys: View | Array, memory: int, *, where: str) -> Array:
    """Return where distinct `keys` have each value of a view's one column, or -1.

    The column is streamed, and may repeat. The result has the smallest dtype that holds
    `len(keys)`, and each key takes about 20 bytes beyond `memory`.
    """
    (column,) = view.columns
    dtype = view.spec(column).dtype
    if isinstance(keys, View) and dtype.kind == "O":
        too_many = len(keys) * (keys.row_bytes() + _ENTRY_BYTES) > source_memory(memory)
        dtype = _DIGEST if too_many else dtype
    wanted, exact = np.empty(len(keys), dtype), np.empty(len(keys), bool)
    for span in _spans(len(keys), view, memory):
        cast, exact[span] = _as_stored(view, keys_at(keys, span), where)
        wanted[span] = _digests(cast) if dtype == _DIGEST else cast
    positions = np.full(len(view), -1, np.min_scalar_type(-len(keys) - 1))
    order = np.argsort(wanted).astype(positions.dtype)
    order = order[exact[order]]
    wanted = wanted[order]
    if len(repeated := order[1:][wanted[1:] == wanted[:-1]]):
        raise duplicates_error(where, column, np.unique(keys_at(keys, repeated[:_BLOCK_ROWS])))
    if len(wanted):
        with closing(_look_up(view, column, wanted, memory)) as blocks:
            for start, places in blocks:
                positions[start : start + len(places)] = np.where(places < 0, -1, order[places])
    return positions


def first_mismatches(view: View, keys: View | Array, memory: int) -> Indices:
    """Return the first few positions at which a view's one column differs from as many keys."""
    for span in _spans(len(view), view, memory):
        stored, given = keys_at(view, span), keys_at(keys, span)
        cast, exact = _as_stored(view, given, view.location)
        both_missing = (stored != stored) & (given != given)
        if (differs := ~(exact & (cast == stored) | both_missing)).any():
            return np.flatnonzero(differs) + int(span.start)
    return np.empty(0, np.int64)


def keys_at(keys: View | Array, positions: slice | Array) -> Array:
    """Return some of the keys in an array, or in a view of one column."""
    if not isinstance(keys, View):
        return keys[positions]
    return dense(read(keys.take(positions))[keys.columns[0]]).ravel()


def _spans(count: int, view: View, memory: int) -> Iterator[slice]:
    step = scan_batch_bytes(memory) // (view.row_bytes() + _ENTRY_BYTES)
    step = min(max(step, 1), _BLOCK_ROWS)
    return (slice(start, start + step) for start in range(0, count, step))


def _as_stored(view: View, keys: Array, where: str) -> tuple[Array, Array]:
    (column,) = view.columns
    return cast_exactly(_of_its_kind(view, column, keys, where), view.spec(column).dtype)


def _digests(texts: Array) -> Array:
    encoded = (text.encode() if isinstance(text, str) else text for text in texts)
    digests = (hashlib.blake2b(data, digest_size=_DIGEST.itemsize).digest() for data in encoded)
    return np.fromiter(digests, _DIGEST, len(texts))


def absent_error(where: str, column: str, keys: Array, advice: str = "") -> MissingKeyError:
    return MissingKeyError(
        f"{where}: no row has {column!r} equal to {_listed(keys)}. Check the keys for case, spaces "
        f"and leading zeros. {advice}".rstrip()
    )


def isin(view: View, column: str, values: Array, memory: int) -> Array:
    """Return a mask, in the column's shape, of the values that equal any of these."""
    spec = view.spec(column)
    mask = np.zeros((len(view), *spec.values.row_shape), bool)
    if not len(values):
        return mask
    cast, exact = cast_exactly(_of_its_kind(view, column, values, view.location), spec.dtype)
    if spec.dtype.kind == "f":
        # Floats are rounded to the column's precision, as they are by `==`.
        exact |= np.isfinite(cast) & (cast != 0)
    if not len(wanted := np.unique(cast[exact])):
        return mask
    with closing(_look_up(view, column, wanted, memory)) as blocks:
        for start, places in blocks:
            mask.reshape(-1)[start : start + len(places)] = places >= 0
    return mask


def _of_its_kind(view: View, column: str, keys: Array, where: str) -> Array:
    """Return a user's keys as they compare with a column's values, or refuse their type."""
    spec = view.spec(column)
    if spec.dtype.kind in "mM":
        keys = comparable_to(view, column, keys)
    elif keys.dtype == object and not all(isinstance(key, str | bytes) for key in keys):
        keys = _as_numbers(keys, column, where)
    if not _is_of_kind(keys, spec.values):
        raise MissingKeyError(
            f"{where}: column {column!r} holds {spec.values.data_type}, so it cannot hold a key "
            f"such as {keys[:1].tolist()[0]!r}. Give keys of the same type."
        )
    return keys


def comparable_to(view: View, column: str, values: Any) -> Any:
    """Return a user's values in the form in which NumPy compares them rightly with a column's."""
    spec = view.spec(column)
    if spec.values.is_text and isinstance(values, str | bytes):
        # NumPy's own types for strings drop their trailing zeros.
        return np.array(values, object)
    if spec.dtype.kind not in "mM":
        return values
    try:
        return comparable(values, spec.dtype)
    except TimeError as error:
        raise MissingKeyError(
            f"{view.location}: column {column!r} holds {spec.values.data_type}, and cannot be "
            f"compared with these values: {error}."
        ) from None


def _is_of_kind(keys: Array, spec: ArraySpec) -> bool:
    if spec.is_text:
        return all(isinstance(key, type(spec.blank)) for key in keys)
    if keys.dtype == object:
        return spec.dtype.kind not in "mM" and not isinstance(keys[0], str | bytes)
    return keys.dtype.kind in (spec.dtype.kind if spec.dtype.kind in "mM" else "biufc")


def cast_exactly(keys: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return keys in a column's dtype, and a mask of those that it holds with no change."""
    with np.errstate(all="ignore"):
        if keys.dtype == dtype or dtype.kind in "OmM":
            cast = keys.astype(dtype)
            return cast, cast == keys
        # Python compares an integer with a float exactly, where NumPy makes both floats.
        given = keys.astype(object)
        low, high = -np.inf, np.inf
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        fitting = [
            key if isinstance(key, complex) and dtype.kind == "c" else _within(key.real, low, high)
            for key in given
        ]
        cast = np.array(fitting, dtype)
        return cast, cast.astype(object) == given


def _within(number: float, low: float, high: float) -> float:
    """Return a number, or zero in place of one that converting would fail on."""
    too_long = isinstance(number, int) and number.bit_length() > 1023
    return number if low <= number <= high and not too_long else 0


def _as_numbers(keys: Array, column: str, where: str) -> Array:
    """Return keys that came as objects, from a list or from pandas, as Python's own numbers."""
    if not all(isinstance(key, int | float | np.number | np.bool_) for key in keys):
        kinds = sorted({type(key).__name__ for key in keys})
        raise MissingKeyError(
            f"{where}: the keys for column {column!r} must be a list of text or a list of numbers, "
            f"but they are of type {listing(kinds)}. Leave out missing values."
        )
    return np.array([key.item() if isinstance(key, np.number) else key for key in keys], object)


def _look_up(
    view: View, column: str, keys: Array, memory: int
) -> Generator[tuple[int, Indices], None, None]:
    """Yield where each block of the flat column starts, and its places in sorted `keys`, or -1."""
    start, texts = 0, {key: i for i, key in enumerate(keys)} if keys.dtype == object else {}
    with closing(scan_values(view, column, memory)) as blocks:
        for values in map(np.ravel, blocks):
            if texts:
                places = np.fromiter(
                    (texts.get(text, -1) for text in values), np.int64, len(values)
                )
            else:
                held = _digests(values) if keys.dtype == _DIGEST else values
                places = np.minimum(keys.searchsorted(held), len(keys) - 1)
                places[keys[places] != held] = -1
            yield start, places
            start += len(values)


def check_distinct(keys: Array, column: str, where: str) -> None:
    ordered = np.sort(keys)
    if len(repeated := np.unique(ordered[1:][ordered[1:] == ordered[:-1]])):
        raise duplicates_error(where, column, repeated)


def _listed(keys: Array) -> str:
    return listing((keys.astype(str) if keys.dtype.kind in "mM" else keys).tolist(), 5)


def duplicates_error(where: str, column: str, keys: Array, advice: str = "") -> SchemaError:
    return SchemaError(
        f"{where}: column {column!r} has duplicate keys, so a key does not name one row: "
        f"{_listed(keys)}. {advice or 'Remove the duplicates, or use a column that has none.'}"
    )
