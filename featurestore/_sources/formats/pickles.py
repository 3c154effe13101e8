"""A file of one pickle, or of many that were appended to it, or of what joblib made of one."""

import bz2
import gzip
import io
import lzma
import pickle
from collections.abc import Generator
from typing import Any, BinaryIO

from featurestore._sources.file_errors import FileProblemError, JoblibError, UntrustedError
from featurestore._sources.formats import pt, unpickle
from featurestore._sources.formats.lazy import whole_file

# By a file's first byte. joblib's default is bare zlib, which it opens itself.
_OPENERS: dict[bytes, Any] = {
    b"\x1f": gzip.open,
    b"B": bz2.open,
    b"\xfd": lzma.open,
    b"]": lzma.open,
}


class _Trusting(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # torch's own function would put a tensor back on the GPU that saved it.
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: pt.load_with_torch(io.BytesIO(data))
        return super().find_class(module, name)


def load(file: BinaryIO, trust: bool) -> Any:
    start = file.tell()
    try:
        return unpickle.load(file, pt.NAMES)
    except UntrustedError as error:
        if not trust:
            raise
        is_joblib = isinstance(error, JoblibError)
    file.seek(start)
    with pt.naming_missing_classes():
        return _load_with_joblib(file) if is_joblib else _Trusting(file, encoding="latin-1").load()


def _load_with_joblib(file: BinaryIO) -> Any:
    import joblib

    return joblib.load(file)


def records(file: BinaryIO, trust: bool) -> Generator[Any, None, None]:
    size = whole_file(file).size
    # Only the size tells the end of the file from a record that stops between two opcodes.
    while file.tell() < size:
        yield load(file, trust)


def compressed_records(file: BinaryIO, trust: bool) -> Generator[Any, None, None]:
    if not trust:
        raise FileProblemError(
            "is compressed as a whole. Decompress it first; or, if it is a pickle or from "
            "joblib.dump, and you trust it to run any code, pass trust=True to fst.files"
        )
    opener = _OPENERS.get(file.read(1))
    file.seek(0)
    with pt.naming_missing_classes():
        if opener is None:
            yield _load_with_joblib(file)
            return
        with opener(file) as stream:
            while stream.peek(1):
                yield _load_with_joblib(stream)
