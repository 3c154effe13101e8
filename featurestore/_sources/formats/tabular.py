"""A Parquet or text file as one record, for where the whole file is a single row."""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from featurestore._base.rows import Ragged, join_rows
from featurestore._sources.file_errors import FileProblemError
from featurestore._write.options import WriteOptions


def records(path: str, keep_types: bool) -> Generator[Any, None, None]:
    yield _Columns(path, keep_types)


class _Columns(Mapping[str, Any]):
    def __init__(self, path: str, keep_types: bool) -> None:
        # Tables are built on the formats, as they can name a file for each row.
        from featurestore._sources.tables import base, opening

        def reader(columns: dict[str, str] | None) -> base.Reader:
            options = base.TableOptions(columns=columns, keep_types=keep_types, strict=False)
            return opening.FileOpener([], [path])(path, options)

        whole, self._reader, self._values = reader(None), reader, dict[str, Any]()
        self._names = [*whole.gathered, *whole.kept]
        # A column that cannot be read is an error only once it is chosen.
        with contextlib.suppress(FileProblemError):
            self._read(whole)

    def _read(self, reader: Any) -> None:
        batches = list(reader.batches(0, WriteOptions.check()))
        for name in batches[0]:
            rows = join_rows([batch[name] for batch in batches])
            if isinstance(rows, Ragged) and len(widths := set(rows.lengths.tolist())) == 1:
                rows = rows.values.reshape(len(rows), widths.pop(), *rows.values.shape[1:])
            self._values[name] = rows

    def __getitem__(self, name: str) -> Any:
        if name in self._names and name not in self._values:
            self._read(self._reader({name: name}))
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
