"""`on=`: matching a dataset's samples to a store's rows by their keys."""

import contextlib
import itertools
from collections.abc import Container, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from featurestore._base.arguments import listing
from featurestore._base.rows import Indices
from featurestore._errors import MissingKeyError, SchemaError
from featurestore._format.snapshot import Snapshot
from featurestore._plan.view import View
from featurestore._read.scan import scan_values
from featurestore._sources.base import Batches
from featurestore.torch._extract.collate import Group
from featurestore.torch._extract.loading import Samples, as_key

Key: TypeAlias = str | bytes | int


@dataclass
class Keys:
    """The entry `on` of the samples, and the column of that name in `stored`, if there is one."""

    on: str
    samples: Samples
    stored: Snapshot | None
    memory: int

    def __post_init__(self) -> None:
        # The first key, which all others must be of a kind with, and the dataset's so far.
        self._first: Key | None = None
        self._places: dict[Key, int] = {}

    def missing(self) -> dict[Key, int]:
        """Return the keys that the store lacks, each with its sample, in the dataset's order."""
        self._read_dataset()
        for key in self._stored():
            self._places.pop(key, None)
        return self._places

    def verified(self, batches: Batches, expected: Iterable[Key]) -> Batches:
        """Rows that were stored under other keys than were looked up would always seem new."""
        expected = iter(expected)
        with contextlib.closing(batches):
            for batch in batches:
                for key, wanted in zip(map(as_key, batch[self.on]), expected, strict=False):
                    if key != wanted:
                        raise SchemaError(
                            f"A sample's {self.on!r} was {wanted!r:.80}, but is {key!r:.80} in its "
                            "batch, which was not stored. Have the dataset give the same key each "
                            "time, and collate_fn leave it as it is."
                        )
                yield batch
                del batch

    def in_stored_order(self) -> Indices:
        """Return the sample that has the key of each stored row."""
        self._read_dataset()
        order = np.fromiter((self._places.get(key, -1) for key in self._stored()), np.int64)
        if absent := int((order < 0).sum()):
            first = itertools.islice(itertools.compress(self._stored(), order < 0), 5)
            raise MissingKeyError(
                f"The dataset has no sample for {absent:,} of the store's rows, such as those "
                f"whose {self.on!r} is {listing(first)}. Nothing was added. Every row needs one."
            )
        return order

    def only_missing(
        self, batches: Generator[list[Group], None, None]
    ) -> Generator[list[Group], None, None]:
        """Take the samples whose keys are stored out of an iterable dataset's batches."""
        stored = set(self._stored())
        with contextlib.closing(batches):
            for groups in batches:
                if new := [part for group in groups for part in self._without(group, stored)]:
                    yield new

    def _without(self, group: Group, stored: Container[Key]) -> list[Group]:
        self._note(keys := list(map(as_key, group.columns[self.on])))
        if len(rows := [row for row, key in enumerate(keys) if key not in stored]) == len(keys):
            return [group]
        return list(map(group.row, rows))

    def _read_dataset(self) -> None:
        samples = self.samples
        if samples.is_store and samples.view is not None:
            self._note(self._column(samples.view))
        else:
            with contextlib.closing(samples.entries(self.on)) as batches:
                self._note(itertools.chain.from_iterable(batches))

    def _note(self, keys: Iterable[Any]) -> None:
        for key in map(self._checked, keys):
            if key in self._places:
                raise SchemaError(
                    f"The dataset has duplicate keys: the samples {self._places[key]:,} and "
                    f"{len(self._places):,} both have {self.on!r} equal to {key!r:.80}. Nothing "
                    "was stored. Remove the duplicates, or use an entry that has none."
                )
            self._places[key] = len(self._places)

    def _stored(self) -> Iterator[Key]:
        if self.stored is None or not self.stored.rows:
            return iter(())
        return map(self._checked, self._column(View.of(self.stored)))

    def _column(self, view: View) -> Iterator[Any]:
        if view.select([self.on]).spec(self.on).is_ragged:
            raise SchemaError(f"{view.location}: column {self.on!r} is ragged, so it is no key.")
        for block in scan_values(view, self.on, self.memory):
            yield from block if block.dtype.kind in "mM" else block.tolist()

    def _checked(self, key: Any) -> Key:
        """Floats and times may be rounded when they are stored, and would then seem new."""
        if not isinstance(key, str | bytes | int):
            raise SchemaError(
                f"on needs one text or whole number for each row, but {self.on!r} holds "
                f"{key!r:.80}. Nothing was stored. Convert the keys, or use another entry."
            )
        self._first = first = key if self._first is None else self._first
        if type(key) is not type(first):
            raise SchemaError(
                f"The keys {self.on!r} of the dataset and the store must be of one type, but they "
                f"include {first!r:.80} and {key!r:.80}. Nothing was stored. Convert the dataset's."
            )
        return key
