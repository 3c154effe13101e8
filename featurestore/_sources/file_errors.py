"""Errors that name the file at fault, and that do not blame it for a fault of the machine."""

import contextlib
import errno
import os
from collections.abc import Iterator

from featurestore._errors import (
    FeatureStoreError,
    SchemaError,
    SourceError,
    StorageError,
    TooLargeError,
)
from featurestore._write.values import UnfitError

# A damaged offset makes a seek fail with one of these.
_BAD_OFFSET = (errno.EINVAL, errno.EOVERFLOW, errno.EFBIG)
_OUT_OF_DESCRIPTORS = "Close other files or raise the limit (ulimit -n), and try again."
_REMEDIES = {
    errno.EMFILE: _OUT_OF_DESCRIPTORS,
    errno.ENFILE: _OUT_OF_DESCRIPTORS,
    errno.ENOSPC: "Make room in the temporary folder, or choose another with TMPDIR.",
}


class MissingFileError(SourceError, FileNotFoundError):
    """A file to import does not exist."""


class ForbiddenFileError(SourceError, PermissionError):
    """This user may not read a file to import."""


class MismatchError(SourceError, SchemaError):
    """Files or samples disagree in their columns, shapes or numbers of rows."""


class FileProblemError(Exception):
    """Something is wrong with a file. The text continues its name, and says what to do."""


class UnevenError(FileProblemError):
    """The arrays in a file do not fit each other, or those of earlier files."""


class UntrustedError(FileProblemError):
    """Loading would run code that the file chooses."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"holds {what}, and loading that can run any code that the file's author chose. Only "
            "arrays and plain containers load by default. If you trust the file, pass trust=True "
            "to fst.files, fst.table or fst.folders"
        )


class JoblibError(UntrustedError):
    def __init__(self) -> None:
        super().__init__("arrays in joblib's own format, which only joblib.load reads")


def damaged(detail: str) -> FileProblemError:
    return FileProblemError(f"is cut short or damaged ({detail}). Copy or save it again")


def too_long_for_gaps(column: str) -> FileProblemError:
    return FileProblemError(
        f"has integers in column {column!r} that would be rounded, as gaps make it a column of "
        f"floats. Keep them exact with text=[{column!r}]"
    )


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn whatever goes wrong while reading a file into an error that names it."""
    try:
        yield
    except (FeatureStoreError, ImportError, Warning):
        raise
    except UnevenError as error:
        raise MismatchError(f"{name} {error}.") from None
    except FileProblemError as error:
        raise _machine_fault(name, error) or SourceError(f"{name} {error}.") from error.__cause__
    except UnfitError as error:
        raise SourceError(f"{name} cannot be stored: a column {error}. {error.advice}") from None
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"{name} does not exist. Check the path.") from None
    except (PermissionError, IsADirectoryError) as error:
        kind = ForbiddenFileError if isinstance(error, PermissionError) else SourceError
        raise kind(f"{name} cannot be read: {error.strerror}.") from error
    except Exception as error:
        # Parsers meet damage with every kind of exception, down to KeyError.
        detail = f"{type(error).__name__}: {error}"[:300]
        problem = f"{damaged(detail)}"
        if isinstance(error, NotImplementedError):
            problem = f"uses a feature that cannot be read ({error!s:.300}). Save it without that"
        raise _machine_fault(name, error) or SourceError(f"{name} {problem}.") from error


def _machine_fault(name: str, error: BaseException) -> FeatureStoreError | None:
    """Return an error for a lack of descriptors, memory or threads, or for a failing disk."""
    text = str(error)
    if isinstance(error, MemoryError) or "memory allocation failed" in text:
        return TooLargeError(
            f"Memory ran out while reading {name}. Free some, or pass a smaller memory=."
        )
    if isinstance(error, RuntimeError) and "can't start new thread" in text:
        code = errno.EAGAIN
    elif not isinstance(error, OSError) or error.errno in (None, 0, *_BAD_OFFSET):
        return None if error.__cause__ is None else _machine_fault(name, error.__cause__)
    else:
        code = error.errno or 0
    remedy = _REMEDIES.get(code, "Try again once that is mended.")
    fault = StorageError(f"The system could not read {name}: {os.strerror(code)}. {remedy}")
    fault.errno = code
    return fault
