"""A Parquet or text file as one record, for where the whole file is a single row."""

from collections.abc import Generator
from typing import Any

from featurestore._sources.formats import parquet, vectors


def records(path: str, keep_types: bool) -> Generator[Any, None, None]:
    with open(path, "rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet:
        yield from parquet.records(path, False, None, keep_types)
    else:
        yield from vectors.records(path, False)
