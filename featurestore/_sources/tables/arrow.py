"""Arrow tables, from Parquet files or from other libraries. Each field of a struct is a column."""

import abc
import collections
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from featurestore._base.rows import Array
from featurestore._sources import batching
from featurestore._sources.file_errors import FileProblemError
from featurestore._sources.tables.arrow_types import Conversion, periods_as_text
from featurestore._sources.tables.base import ColumnBatches, Reader, TableOptions
from featurestore._write.alignment import index_name
from featurestore._write.options import WriteOptions
from featurestore._write.values import convert

# The keys under which libraries keep their own notes in a schema.
_OF_LIBRARIES = re.compile(
    rb"pandas|PANDAS_ATTRS|huggingface|content_defined_chunking|r|geo|ARROW:.*"
    rb"|(org|com|parquet|writer|iceberg)\..*"
)
_INDEX_LEVEL = re.compile(r"__index_level_[0-9]+__")


class ArrowReader(Reader):
    """`constants` has a scalar for each column that is the same in every row, as a partition is."""

    def __init__(
        self, schema: Any, rows: int | None, constants: Mapping[str, Any], options: TableOptions
    ) -> None:
        import pyarrow

        self.schema, self._rows = schema, rows
        # The stored column that each comes from, and the way down through its structs.
        self._routes: dict[str, tuple[Any, ...]] = {}
        pandas, stored, implied = schema.pandas_metadata or {}, set(schema.names), set[str]()
        saved = {column.get("field_name"): column["name"] for column in pandas.get("columns", ())}
        for field in schema:
            name = field.name
            # pandas saves an index under such a name if it has none, or that of a column. Old
            # releases did so for any index, and put this name in the metadata if it had none.
            if _INDEX_LEVEL.fullmatch(name):
                if (name := saved.get(name) or name) == field.name:
                    if pyarrow.types.is_integer(field.type):
                        continue
                    name = index_name(stored | implied)
                elif name in stored:
                    continue
                implied.add(name)
            self._add(name, (field.name,), field.type)
        # The columns that are not stored: a range of numbers, or a scalar.
        self._unstored = {name: value for name, value in constants.items() if name not in stored}
        for index in pandas.get("index_columns", ()):
            if isinstance(index, dict) and index["name"] not in (None, *stored):
                numbers = range(index["start"], index["stop"], index["step"])
                # The metadata outlives a filter, and then does not fit the rows.
                if len(numbers) == rows:
                    self._unstored[str(index["name"])] = numbers
        super().__init__([*self._routes, *self._unstored], options, {*implied, *self._unstored})

    def _add(self, name: str, route: tuple[Any, ...], kind: Any) -> None:
        import pyarrow

        if pyarrow.types.is_struct(kind := getattr(kind, "storage_type", kind)):
            for place, field in enumerate(kind):
                self._add(f"{name}_{field.name}", (*route, place), field.type)
        elif self._routes.setdefault(name, route) is not route:
            raise FileProblemError(f"has two columns called {name!r}. Rename one")

    @abc.abstractmethod
    def record_batches(self, fields: Sequence[str], start: int, size: int) -> Iterator[Any]:
        """Yield record batches that have these stored columns, of about `size` bytes as rows."""

    def count(self) -> int | None:
        return self._rows

    def batches(self, start: int, options: WriteOptions) -> ColumnBatches:
        needed = [*self.kept.values(), *(p for places in self.gathered.values() for p in places)]
        for first, arrays in self._arrays(needed, start, batching.read_bytes(options)):
            batch = {name: self._matrix(arrays, at, first) for name, at in self.gathered.items()}
            for name, place in self.kept.items():
                batch[name] = values = self._values(arrays[place], place, first)
                if isinstance(values, np.ndarray) and values.ndim == 1:
                    self.refuse_gaps(values[:, None], [place], first)
            yield batch

    def file_names(self, place: int) -> tuple[list[str], Sequence[int]]:
        batches = self._arrays([place], 0, 1 << 20)
        names = [
            name for row, arrays in batches for name in self._values(arrays[place], place, row)
        ]
        return names, range(len(names))

    def _arrays(
        self, places: Sequence[int], start: int, size: int
    ) -> Iterator[tuple[int, dict[int, Any]]]:
        """Yield a batch's first row and its Arrow arrays. If there are no rows, they are empty."""
        import pyarrow

        names, row = {place: self.names[place] for place in places}, start
        fields = list({self._routes[n][0]: None for n in names.values() if n in self._routes})

        def columns(batch: Any) -> Iterator[tuple[int, Any]]:
            stored = dict(zip(batch.schema.names, batch.columns, strict=True))
            for place, name in names.items():
                if name in self._routes:
                    field, *route = self._routes[name]
                    values = periods_as_text(stored[field], self.schema.field(field))
                    yield place, functools.reduce(_child, route, values)
                elif isinstance(value := self._unstored[name], range):
                    yield place, pyarrow.array(value[row : row + len(batch)], pyarrow.int64())
                else:
                    yield place, pyarrow.repeat(value, len(batch))

        for batch in filter(len, self.record_batches(fields, start, size)):
            yield row, dict(columns(batch))
            row += len(batch)
        if row == start:
            empty = {field: pyarrow.nulls(0, self.schema.field(field).type) for field in fields}
            yield row, dict(columns(pyarrow.record_batch(empty)))

    def _values(self, array: Any, place: int, first: int) -> Any:
        gaps, text = place in self.optional, place in self.text
        conversion = Conversion(self.names[place], gaps, text, self.options.keep_types)
        return conversion.rows(array, np.arange(first, first + len(array)), outer=True)

    def _matrix(self, arrays: Mapping[int, Any], places: Sequence[int], first: int) -> Array:
        import pyarrow
        from pyarrow import types

        # Columns of one type are converted together, as there may be tens of thousands.
        by_type: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
        for number, place in enumerate(places):
            if (array := arrays[place]).null_count or types.is_dictionary(array.type):
                array = pyarrow.array(self._values(array, place, first))
            by_type[array.type][number] = array
        blocks = []
        for kind, columns in by_type.items():
            if not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
                raise self.not_a_number(places[min(columns)])
            flat = pyarrow.concat_arrays(list(columns.values())).to_numpy(zero_copy_only=False)
            blocks.append(flat.reshape(len(columns), len(array)).T)
        matrix = np.empty((len(array), len(places)), np.result_type(*blocks))
        for columns, block in zip(by_type.values(), blocks, strict=True):
            matrix[:, list(columns)] = convert(block, matrix.dtype, None)
        self.refuse_gaps(matrix, places, first)
        return matrix

    def attributes(self) -> dict[str, Any]:
        """Return the user's metadata, a DataFrame's `attrs`, and Hugging Face's class names."""
        metadata = self.schema.metadata or {}
        attributes = {
            key.decode(errors="replace"): value
            for key, value in metadata.items()
            if not _OF_LIBRARIES.fullmatch(key)
        }
        attributes |= (self.schema.pandas_metadata or {}).get("attributes", {})
        attributes |= json.loads(metadata.get(b"PANDAS_ATTRS", "{}"))
        features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features")
        for column, place in self.kept.items():
            feature = (features or {}).get(self.names[place])
            # A list of labels, such as the tags of a sentence's words.
            while isinstance(feature, dict) and "feature" in feature:
                feature = feature["feature"]
            if isinstance(feature, dict) and "names" in feature:
                attributes[column] = {"names": feature["names"]}
        return attributes


def _child(struct: Any, place: int) -> Any:
    return getattr(struct, "storage", struct).flatten()[place]
