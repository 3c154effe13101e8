"""A file of one pickle, or of many that were appended to it."""

import io
import pickle
from collections.abc import Generator
from typing import Any, BinaryIO

from featurestore._ingest.formats import pt, unpickle
from featurestore._ingest.formats.lazy import whole_file
from featurestore._ingest.problems import UntrustedError, damaged


class _Trusting(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # torch's own function would put a tensor back on the GPU that saved it.
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: pt.load_with_torch(io.BytesIO(data))
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise pt.missing_class(error) from error


def load(file: BinaryIO, trust: bool) -> Any:
    start = file.tell()
    try:
        return unpickle.Unpickler(file, pt.NAMES).load()
    except UntrustedError:
        if not trust:
            raise
    file.seek(start)
    return _Trusting(file, encoding="latin-1").load()


def records(file: BinaryIO, trust: bool) -> Generator[Any, None, None]:
    size, number = whole_file(file).size, 0
    # Only the size tells the end of the file from a record that stops between two instructions.
    while file.tell() < size:
        number += 1
        try:
            held = [load(file, trust)]
        except (EOFError, pickle.UnpicklingError) as error:
            raise damaged(f"in record {number:,}: {error}") from error
        yield held.pop()
