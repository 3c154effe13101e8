"""A file of one pickle, or of many that were appended to it, or of what joblib made of one."""

import io
import pickle
from collections.abc import Generator
from typing import Any, BinaryIO

from featurestore._sources.formats import pt, unpickle
from featurestore._sources.formats.lazy import whole_file
from featurestore._sources.problems import UntrustedError, damaged


class _Trusting(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # torch's own function would put a tensor back on the GPU that saved it.
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: pt.load_with_torch(io.BytesIO(data))
        if module.startswith("joblib.numpy_pickle"):
            raise unpickle.JoblibError
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise pt.missing_class(error) from error


def load(file: BinaryIO, trust: bool, by_entry: bool = False) -> Any:
    """With `by_entry`, a dict of many entries stays in the file, and reading it moves the file."""
    start = file.tell()

    def unpickler() -> unpickle.Unpickler:
        file.seek(start)
        return unpickle.Unpickler(file, pt.NAMES)

    try:
        return unpickle.record_or_entries(unpickler) if by_entry else unpickler().load()
    except UntrustedError:
        if not trust:
            raise
    try:
        file.seek(start)
        return _Trusting(file, encoding="latin-1").load()
    except unpickle.JoblibError:
        file.seek(start)
        return _load_with_joblib(file)


def _load_with_joblib(file: BinaryIO) -> Any:
    import joblib

    try:
        return joblib.load(file)
    except (ImportError, AttributeError) as error:
        raise pt.missing_class(error) from error


def joblib_records(file: BinaryIO, trust: bool) -> Generator[Any, None, None]:
    """Yield the one record of a file that joblib compressed."""
    if not trust:
        raise unpickle.JoblibError
    yield _load_with_joblib(file)


def records(file: BinaryIO, trust: bool, by_entry: bool = False) -> Generator[Any, None, None]:
    size, number = whole_file(file).size, 0
    # Only the size tells the end of the file from a record that stops between two instructions.
    while file.tell() < size:
        number += 1
        try:
            held = [load(file, trust, by_entry)]
        except (EOFError, pickle.UnpicklingError) as error:
            raise damaged(f"in record {number:,}: {error}") from error
        end = file.tell()
        yield held.pop()
        file.seek(end)
