"""Appending batches to a set of columns, all or nothing. Immutable, like the appenders in it."""

import functools
import itertools
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from featurestore._base.arguments import format_size, listing
from featurestore._base.rows import Array, Indices, Ragged, Rows
from featurestore._errors import CorruptStoreError, SchemaError, warn
from featurestore._format import limits
from featurestore._format.codecs import FormatError
from featurestore._format.precision import Precision, stored_dtype
from featurestore._format.schema import (
    BYTES,
    TEXT,
    ArraySpec,
    ColumnSpec,
    check_names,
    choose_layout,
    offsets_name,
)
from featurestore._format.snapshot import Snapshot
from featurestore._format.versions import first_codec
from featurestore._plan.budget import (
    appender_memory,
    encode_memory,
    pending_bytes,
    source_batch_bytes,
)
from featurestore._storage.base import Storage
from featurestore._write import chunking
from featurestore._write.appender import Appender
from featurestore._write.claim import Claim
from featurestore._write.features import aligned, feature_names, with_feature_names
from featurestore._write.options import WriteOptions
from featurestore._write.values import (
    SparseRows,
    UnfitError,
    as_array,
    as_ragged,
    as_sparse,
    check_kind,
    convert,
    data_type_of,
)

# A sparse batch is made dense this much at a time, which stays in the CPU's cache.
_DENSE_BYTES = 8 << 20
# Ragged rows of this many items, each this large, are bags: `draw` reads a few items of each.
_BAG_ITEMS, _BAG_ITEM_BYTES, _BAG_CHUNK_BYTES = 4096, 1 << 10, 4 << 10


@dataclass(frozen=True)
class _Column:
    values: Appender
    offsets: Appender | None
    precision: Precision

    @property
    def spec(self) -> ColumnSpec:
        return ColumnSpec(
            self.values.spec, self.offsets.spec if self.offsets else None, self.precision
        )

    @property
    def appenders(self) -> tuple[Appender, ...]:
        return (self.values,) if self.offsets is None else (self.values, self.offsets)

    @property
    def is_undecided(self) -> bool:
        return not self.values.length and self.values.compression is not None

    def map(self, step: Callable[[Appender], Appender]) -> "_Column":
        return replace(self, values=step(self.values), offsets=self.offsets and step(self.offsets))

    def extended(
        self, rows: Rows, given: Any, make_room: Callable[[Appender, Indices], Appender]
    ) -> "_Column":
        """`given` is what the rows were made from, which may name their features."""
        spec, values, offsets = self.values.spec, self.values, self.offsets
        names = [] if rows is given else feature_names(given, ragged=offsets is not None)
        if names and len(rows):
            if stored := spec.feature_names():
                rows = aligned(rows, given, names, stored)
            else:
                values = replace(values, spec=with_feature_names(spec, names))
        items = rows.values if isinstance(rows, Ragged) else rows
        if len(items):
            _check_fit(spec, items, ragged=offsets is not None)
            if spec.is_text:
                sizes = chunking.string_sizes(spec, items)
                values = make_room(values, sizes).with_strings(items, sizes)
            else:
                to_stored = functools.partial(convert, dtype=spec.dtype, precision=self.precision)
                values = values.extended(items, to_stored)
        if isinstance(rows, Ragged) and offsets is not None:
            offsets = offsets.extended(rows.bounds[1:] + self.values.length, np.ascontiguousarray)
        return _Column(values, offsets, self.precision)


@dataclass(frozen=True)
class Columns:
    """The columns being written. The first batch defines them, unless a store has already."""

    storage: Storage
    options: WriteOptions
    # What to call the store in a message; `storage` may be a folder that will take its place.
    location: str
    claim: Claim
    columns: Mapping[str, _Column]
    # The names of arrays that share the store but are not written to.
    taken: tuple[str, ...] = ()
    # For messages, which say what a refused batch was not.
    verb: str = "appended"
    # Says where an array can be written anew, if anywhere. Without it, layouts are fixed.
    rechunk_to: Callable[[Appender], Storage | None] | None = None

    def resumed(self, snapshot: Snapshot, full_bytes: Mapping[str, int]) -> Self:
        """Continue a store's columns. `full_bytes` gives the size of each array's full shards."""
        if snapshot.columns:
            self._check_options(list(snapshot.by_name))
        columns = {}
        for column in snapshot.columns:
            name = column.name
            asked = self.options.precision.get(name, column.precision)
            if asked != column.precision or (name in self.options.ragged and not column.is_ragged):
                raise SchemaError(
                    f"{self.location}: column {name!r} holds {column.describe()} with precision "
                    f"{column.precision!r}, and appending cannot change that. Drop the option, "
                    "or rewrite the store with fst.write."
                )
            fresh = self._start(column, len(snapshot.columns))
            try:
                columns[name] = fresh.map(lambda a: Appender.resume(a, full_bytes[a.spec.name]))
            except FormatError as error:
                raise CorruptStoreError(
                    f"{self.location}: cannot append, since the last rows of column {name!r} are "
                    f"damaged: {error}. store.verify() names them; copy the others to a new store."
                ) from None
        return replace(self, columns=columns)

    def at_shard(self, columns: Sequence[ColumnSpec], number: int) -> Self:
        """Start writing these columns at a shard, with all of their settings fixed.

        The rows before it count as this author's, and as taking no bytes.
        """

        def start(fresh: Appender) -> Appender:
            length = number * fresh.spec.shard_rows
            authors = ((0, fresh.author),) if length else ()
            spec = replace(fresh.spec, length=length, authors=authors, stored_bytes=0, text_bytes=0)
            return Appender.resume(replace(fresh, spec=spec, compression=None), 0)

        started = {c.name: self._start(c, len(columns)).map(start) for c in columns}
        return replace(self, columns=started)

    @property
    def rows(self) -> int:
        return next((column.appenders[-1].length for column in self.columns.values()), 0)

    @property
    def specs(self) -> tuple[ColumnSpec, ...]:
        """The columns as last published."""
        return tuple(column.spec for column in self.columns.values())

    @property
    def appenders(self) -> list[Appender]:
        return [appender for column in self.columns.values() for appender in column.appenders]

    def stored_row_bytes(self) -> float:
        """Return what a row takes on disk, judged by the chunks that are encoded so far."""
        total = 0.0
        for appender in self.appenders:
            shards, spec = (*appender.full, appender.shard), appender.spec
            size = appender.full_bytes + sum(sum(shard.sizes) for shard in shards)
            each = size / (appender.length - appender.pending) if size else spec.row_bytes
            total += each * appender.length / self.rows
        return total

    def map(self, step: Callable[[Appender], Appender]) -> Self:
        return replace(self, columns={n: column.map(step) for n, column in self.columns.items()})

    def extended(self, batch: Mapping[str, Any]) -> Self:
        """Return the columns with a batch added, or raise SchemaError."""
        self._check_names(batch)
        name = ""
        try:
            given: dict[str, Rows | SparseRows] = {}
            for name, value in batch.items():
                if self._is_ragged(name, value):
                    given[name] = as_ragged(value)
                else:
                    given[name] = as_sparse(value) or as_array(value)
            self._check_lengths(given)
            columns = dict(self.columns)
            size = min(source_batch_bytes(self.options.memory), _DENSE_BYTES)
            for name, whole in given.items():
                for rows in whole.dense_batches(size) if isinstance(whole, SparseRows) else [whole]:
                    if name not in columns or (len(rows) and columns[name].is_undecided):
                        columns[name] = self._defined(name, rows, len(given))
                    columns[name] = columns[name].extended(rows, batch[name], self._make_room)
        except UnfitError as error:
            raise SchemaError(
                f"{self.location}: column {name!r} {error}. Nothing was {self.verb}. {error.advice}"
            ) from None
        return replace(self, columns=columns)

    def _make_room(self, values: Appender, sizes: Indices) -> Appender:
        """Return an appender of the same strings, whose chunks suit more of these sizes."""
        length, total = values.length + len(sizes), values.text_bytes + int(sizes.sum())
        grown = replace(values.spec, length=length, text_bytes=total)
        last = np.append(values.sizes, sizes)
        is_heavy = chunking.has_heavy_chunk(grown, last, self.options.chunk_size)
        if self.rechunk_to and (is_heavy or chunking.mean_has_drifted(grown)):
            if (storage := self.rechunk_to(values)) is not None:
                values = self._rechunked(values, sizes, storage)
                last = np.append(values.sizes, sizes)
            elif is_heavy:
                warn(
                    f"{self.location}: the values of column {grown.name!r} have outgrown its "
                    "chunks, which cannot be changed on an object store or a mount point, so "
                    "writing and reading them takes more than memory=. Write the store to a "
                    "folder on a disk, and put it here with fst.copy."
                )
        if chunking.overflows(values.spec, last):
            raise UnfitError(
                f"holds up to {format_size(limits.MAX_CHUNK_BYTES)} in a chunk, and these values "
                f"of up to {format_size(sizes.max())} would make a larger one",
                "Cut them into smaller ones, or pass a smaller chunk_size.",
            )
        return values

    def _rechunked(self, values: Appender, sizes: Indices, storage: Storage) -> Appender:
        spec = values.spec
        if storage != values.storage:
            # Readers may know the old layout, and only an id makes them refuse the new shards.
            spec = replace(spec, id=secrets.token_bytes(16))
        earlier = (chunking.string_sizes(spec, rows) for rows in values.strings())
        try:
            spec = chunking.fitted(spec, itertools.chain(earlier, [sizes]), self.options.chunk_size)
        except FormatError as error:
            raise CorruptStoreError(
                f"{self.location}: these values need column {spec.name!r} to be written anew, but "
                f"it is damaged: {error}. Nothing was {self.verb}. store.verify() names the rows."
            ) from None
        return values.rechunked(spec, storage)

    def _is_ragged(self, name: str, value: Any) -> bool:
        if name not in self.columns:
            return name in self.options.ragged or isinstance(value, Ragged)
        ragged = self.columns[name].offsets is not None
        if isinstance(value, Ragged) and not ragged:
            raise UnfitError("has rows of one shape, but these are ragged", "Use another column.")
        return ragged

    def _check_names(self, batch: Mapping[str, Any]) -> None:
        if not batch:
            raise SchemaError(f"{self.location}: a batch needs at least one column.")
        if not self.columns:
            if len(batch) + len(self.taken) > limits.MAX_COLUMNS:
                raise SchemaError(
                    f"{self.location}: a store has at most {limits.MAX_COLUMNS:,} columns. Put the "
                    "features into one column, as in {'x': frame.to_numpy()}."
                )
            offsets = [offsets_name(n) for n, value in batch.items() if self._is_ragged(n, value)]
            check_names([*batch, *offsets], self.location, self.taken)
            self._check_options(list(batch))
        elif batch.keys() != self.columns.keys():
            missing = [name for name in self.columns if name not in batch]
            extra = [name for name in batch if name not in self.columns]
            problems = [f"lacks {listing(missing)}"] * bool(missing)
            problems += [f"also has {listing(extra)}"] * bool(extra)
            raise SchemaError(
                f"{self.location}: the columns are {listing(self.columns)}, but this batch "
                f"{' and '.join(problems)}. Nothing was {self.verb}. Give every column in each "
                "batch; fst.add_columns adds new ones."
            )

    def _check_options(self, names: list[str]) -> None:
        for option, named in self.options.named_columns().items():
            if unknown := [name for name in named if name not in names]:
                raise SchemaError(
                    f"{self.location}: {option} names {listing(unknown)}, but the columns are "
                    f"{listing(names)}. Nothing was {self.verb}. Correct the name."
                )

    def _check_lengths(self, given: Mapping[str, Rows | SparseRows]) -> None:
        if len({len(rows) for rows in given.values()}) > 1:
            lengths = ", ".join(f"{name!r} has {len(rows):,}" for name, rows in given.items())
            raise SchemaError(
                f"{self.location}: the columns of a batch need equally many rows, but {lengths}. "
                f"Nothing was {self.verb}. Rows lie on the first axis."
            )

    def _defined(self, name: str, rows: Rows, count: int) -> _Column:
        """Return a column for these rows. One that has no values yet may only be a placeholder."""
        items = rows.values if isinstance(rows, Ragged) else rows
        old = self.columns.get(name)
        if old and not _is_placeholder(old.spec, items):
            return old
        precision = old.precision if old else self.options.precision.get(name)
        is_long = isinstance(rows, Ragged) and len(items) >= _BAG_ITEMS * max(len(rows), 1)
        values = self._new_array(name, items, precision, is_long=is_long)
        offsets = None
        if isinstance(rows, Ragged):
            offsets = self._new_array(offsets_name(name), rows.bounds, None)
        column = self._start(ColumnSpec(values, offsets, precision), count)
        return replace(column, offsets=old.offsets) if old else column

    def _new_array(
        self, name: str, items: Array, precision: Precision, *, is_long: bool = False
    ) -> ArraySpec:
        data_type, row_shape = data_type_of(items), items.shape[1:]
        if precision is not None:
            if items.dtype.kind != "f":
                raise UnfitError(
                    f"holds {data_type}, but precision applies to floats",
                    "Leave it out for this one.",
                )
            data_type = stored_dtype(np.dtype(data_type), precision).name
        if precision == "int8" and len(items) and not row_shape:
            warn(
                f"{self.location}: column {name!r} gets a scale for each single value, so int8 "
                "makes it larger. Choose 'float16' or 'bfloat16' for it."
            )
        if 0 in row_shape or len(row_shape) > limits.MAX_ROW_DIMENSIONS:
            raise UnfitError(
                f"cannot hold rows of shape {row_shape}",
                f"A row has at least one value, and at most {limits.MAX_ROW_DIMENSIONS} axes.",
            )
        codec = first_codec(self.options.compression_of(name), data_type, row_shape, precision)
        spec = ArraySpec(name, secrets.token_bytes(16), data_type, row_shape, 1, 1, codec)
        row_bytes, chunk_size = spec.row_bytes, self.options.chunk_size
        if row_bytes > limits.MAX_CHUNK_BYTES:
            raise UnfitError(
                f"got rows of {format_size(row_bytes)}, over the limit of "
                f"{format_size(limits.MAX_CHUNK_BYTES)}",
                "Check that rows lie on the first axis, or cut them into smaller ones.",
            )
        if codec.records is not None:
            # A record's end and scale may take eight times as much as a tiny row.
            chunk_size = min(chunk_size, limits.MAX_CHUNK_BYTES // 8)
        if spec.is_text:
            sizes = chunking.string_sizes(spec, items[: chunking.MOST_STRINGS])
            spec = chunking.fitted(spec, [sizes], chunk_size)
        else:
            if is_long and row_bytes >= _BAG_ITEM_BYTES and self.options.is_default_chunk_size:
                chunk_size = _BAG_CHUNK_BYTES
            chunk_rows, shard_chunks = choose_layout(row_bytes, chunk_size)
            spec = replace(spec, chunk_rows=chunk_rows, shard_chunks=shard_chunks)
        return self.claim.applied_to(spec)

    def _start(self, column: ColumnSpec, count: int) -> _Column:
        def start(spec: ArraySpec) -> Appender:
            memory = encode_memory(self.options.memory, count)
            pending = pending_bytes(appender_memory(self.options.memory, count))
            fixed = spec.emptied or self.claim.fixes_codec(spec)
            compression = None if fixed else self.options.compression_of(column.name)
            return Appender(self.storage, spec, self.claim.author, memory, pending, compression)

        return _Column(
            start(column.values),
            start(column.offsets) if column.offsets else None,
            column.precision,
        )


def _is_placeholder(column: ColumnSpec, items: Array) -> bool:
    """An empty list comes as flat float64, and an empty array of bytes looks like one of text."""
    if column.values.data_type == TEXT:
        return data_type_of(items) == BYTES
    flat_dtype = stored_dtype(np.dtype(np.float64), column.precision)
    return column.dtype == flat_dtype and not column.values.row_shape


def _check_fit(spec: ArraySpec, items: Array, *, ragged: bool) -> None:
    if items.shape[1:] != spec.row_shape:
        ours, theirs = ((None,) * ragged + shape for shape in (spec.row_shape, items.shape[1:]))
        raise UnfitError(
            f"holds rows of shape {ours}, but this batch has rows of shape {theirs}",
            "Reshape the batch, or write it to another column.",
        )
    check_kind(spec.data_type, items)
