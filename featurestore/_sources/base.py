"""The protocol, and sources built from other sources."""

import abc
import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from featurestore._base.arguments import listing
from featurestore._errors import SchemaError, warn
from featurestore._format.history import History
from featurestore._plan.budget import equal_share
from featurestore._write.options import WriteOptions

# Values by column: anything that the writer takes, and that has a length and can be sliced.
SourceBatch: TypeAlias = Mapping[str, Any]
Batches: TypeAlias = Generator[SourceBatch, None, None]

# Raise this whenever the same call on the same files would store other values. A store from before
# is then refused, and is neither continued nor returned as finished.
_FINGERPRINT_VERSION = 1


class Source(abc.ABC):
    """Rows that can be read once or more, always in the same order."""

    # Whether a source with a fingerprint can start at any row.
    resumes = True

    def count(self) -> int | None:
        """Return the number of rows, if that is cheap to know."""
        return None

    def input_bytes(self) -> int | None:
        """Return the size of the files that the rows come from, if they do."""
        return None

    def fingerprint(self) -> str | None:
        """Return text that changes whenever the rows might.

        A source that has one is committed as it is read, and a rerun resumes. Any other is
        written all or nothing.
        """
        return None

    def digest(self) -> str | None:
        """Return a fingerprint for use beside a source that has one, even if that costs a pass."""
        return self.fingerprint()

    def as_column(self, name: str) -> "Source":
        """Return the source as the one column `name`."""
        return Named(name, self)

    def attrs(self) -> Mapping[str, Any]:
        """Return attributes that a store made from this source should have."""
        return {}

    def entry_names(self) -> Iterator[Any] | None:
        """Return what the rows are called, if they are named entries that are read without ids."""
        return None

    def shuffled_columns(self) -> list[str]:
        """Return the columns whose rows are in the order of a `to_dask(shuffle=True)`."""
        return []

    def provenance(self) -> Mapping[str, Mapping[str, Any]]:
        """Return a record of what made each column. It is asked at every commit."""
        return {}

    def history(self, token: int) -> History | None:
        """Return the history of the store whose rows these are, if they are all of it, in order."""
        return None

    @abc.abstractmethod
    def batches(self, start: int, options: WriteOptions) -> Batches:
        """Yield the rows from `start` on, within `options.memory`.

        `start` is 0 unless there is a fingerprint. A source with no rows yields an empty batch,
        from which the store learns its columns.
        """


def import_fingerprint(kind: str, **state: Any) -> str:
    """Hash a source's state, which holds only JSON's types, so that no class's name enters it.

    The order of a dict's keys does not count. Where it matters, pass a list of its items.
    """
    document = {"version": _FINGERPRINT_VERSION, "kind": kind, "state": state}
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def row_count(rows: Any) -> int:
    # SciPy's matrices and lazy arrays have no `len`.
    return int(rows.shape[0]) if getattr(rows, "shape", ()) else len(rows)


def batch_length(batch: SourceBatch) -> int:
    return row_count(next(iter(batch.values())))


class Named(Source):
    """A source of one column, under another name. `attrs` are those of that column."""

    def __init__(self, name: str, source: Source, attrs: Mapping[str, Any] | None = None) -> None:
        self._name, self._source, self._attrs = name, source, attrs

    def attrs(self) -> Mapping[str, Any]:
        return {self._name: dict(self._attrs)} if self._attrs else {}

    def provenance(self) -> Mapping[str, Mapping[str, Any]]:
        return dict(zip([self._name], self._source.provenance().values(), strict=False))

    def history(self, token: int) -> History | None:
        return self._source.history(token)

    def count(self) -> int | None:
        return self._source.count()

    def input_bytes(self) -> int | None:
        return self._source.input_bytes()

    def fingerprint(self) -> str | None:
        inner = self._source.fingerprint()
        return inner and import_fingerprint("column", name=self._name, source=inner)

    def digest(self) -> str | None:
        inner = self._source.digest()
        return inner and import_fingerprint("column", name=self._name, source=inner)

    def batches(self, start: int, options: WriteOptions) -> Batches:
        # The source's own name for its column may be that of another, which is ragged.
        if self._name not in options.ragged:
            options = replace(options, ragged=frozenset())
        with contextlib.closing(self._source.batches(start, options)) as batches:
            for batch in batches:
                if len(batch) != 1:
                    raise SchemaError(
                        f"Column {self._name!r} needs one array, but its source has "
                        f"{listing(batch)}. Choose one of them."
                    )
                yield {self._name: next(iter(batch.values()))}


class Zipped(Source):
    """Sources of different columns, side by side. Those in `names` come first, in that order."""

    def __init__(self, sources: Sequence[Source], names: Sequence[str] = ()) -> None:
        self.sources, self._names = sources, names

    def count(self) -> int | None:
        return next((n for source in self.sources if (n := source.count()) is not None), None)

    def fingerprint(self) -> str | None:
        if not any(source.fingerprint() for source in self.sources):
            return None
        digests = [source.digest() for source in self.sources]
        if not all(digests):
            return None
        return import_fingerprint("columns", sources=digests, names=list(self._names))

    def entry_names(self) -> Iterator[Any] | None:
        return next(filter(None, (source.entry_names() for source in self.sources)), None)

    def shuffled_columns(self) -> list[str]:
        return [name for source in self.sources for name in source.shuffled_columns()]

    def provenance(self) -> Mapping[str, Mapping[str, Any]]:
        return dict(item for source in self.sources for item in source.provenance().items())

    def history(self, token: int) -> History | None:
        return next(filter(None, (source.history(token) for source in self.sources)), None)

    def input_bytes(self) -> int | None:
        return sum(source.input_bytes() or 0 for source in self.sources) or None

    def attrs(self) -> Mapping[str, Any]:
        offered = [item for source in self.sources for item in source.attrs().items()]
        merged = dict(offered)
        if disputed := {name: value for name, value in offered if merged[name] != value}:
            warn(
                f"The columns' sources disagree on the attributes {listing(disputed)}, so those "
                "are left out. Pass attrs= to store one."
            )
        return {name: value for name, value in merged.items() if name not in disputed}

    def check(self, options: WriteOptions) -> None:
        """Refuse sources whose rows are known not to belong together."""

    def batches(self, start: int, options: WriteOptions) -> Batches:
        self.check(options)
        share = replace(options, memory=equal_share(options.memory, len(self.sources)))
        with contextlib.ExitStack() as stack:
            streams = [
                stack.enter_context(contextlib.closing(source.batches(start, share)))
                for source in self.sources
            ]
            held = [next(stream, None) for stream in streams]
            self._check_counts(held)
            names = self.ordered(held)
            done = start
            while any(batch is not None for batch in held):
                batches = self._check_all_present(held, names, done)
                count = min(map(batch_length, batches))
                joined = {name: rows[:count] for batch in batches for name, rows in batch.items()}
                yield {name: joined[name] for name in names}
                done += count
                held = [
                    {name: rows[count:] for name, rows in batch.items()}
                    if batch_length(batch) > count
                    else next(filter(batch_length, stream), None)
                    for batch, stream in zip(batches, streams, strict=True)
                ]

    def ordered(self, first: Sequence[SourceBatch | None]) -> list[str]:
        """Return the columns in their order, given a batch of each source."""
        given = [name for batch in first for name in batch or ()]
        if twice := [name for name, count in Counter(given).items() if count > 1]:
            raise SchemaError(
                f"Two sources give the column {listing(twice)}. Rename one, or choose what to take "
                "from files with key=."
            )
        return list(dict.fromkeys([*self._names, *given]))

    def _check_counts(self, first: Sequence[SourceBatch | None]) -> None:
        """Refuse unequal lengths before anything is written, where they are known."""
        counts = {
            name: count
            for source, batch in zip(self.sources, first, strict=True)
            if (count := source.count()) is not None
            for name in batch or ()
        }
        check_equal_counts(counts)

    def _check_all_present(
        self, held: Sequence[SourceBatch | None], names: Sequence[str], done: int
    ) -> list[SourceBatch]:
        batches = [batch for batch in held if batch is not None]
        if len(batches) < len(held):
            longer = [name for batch in batches for name in batch]
            raise SchemaError(
                f"The columns need equally many rows, but after {done:,} rows "
                f"{listing(name for name in names if name not in longer)} ended and "
                f"{listing(longer)} did not."
            )
        return batches


def check_equal_counts(counts: Mapping[str, int], advice: str | None = None) -> None:
    if len(set(counts.values())) > 1:
        lengths = ", ".join(f"{name!r} has {count:,}" for name, count in counts.items())
        advice = advice or (
            "Rows lie on the first axis; where each file is one row, use "
            "fst.files(..., stack=True)."
        )
        raise SchemaError(
            f"The columns need equally many rows, but {lengths}. Nothing was written. {advice}"
        )
