"""Errors that name the file at fault."""

import contextlib
from collections.abc import Iterator

from featurestore._errors import FeatureStoreError, SchemaError, SourceError
from featurestore._write.values import UnfitError


class MissingFileError(SourceError, FileNotFoundError):
    """A file to import does not exist."""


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
    except FeatureStoreError:
        raise
    except UnevenError as error:
        raise MismatchError(f"{name} {error}.") from None
    except FileProblemError as error:
        raise SourceError(f"{name} {error}.") from error.__cause__
    except UnfitError as error:
        raise SourceError(f"{name} cannot be stored: a column {error}. {error.advice}") from None
    except Exception as error:
        if isinstance(error, FileNotFoundError):
            raise MissingFileError(f"{name} does not exist. Check the path.") from None
        if isinstance(error, PermissionError | IsADirectoryError):
            raise SourceError(f"{name} cannot be read: {error.strerror}.") from error
        # Parsers meet damage with every kind of exception, down to MemoryError and KeyError.
        detail = f"{type(error).__name__}: {error}"[:300]
        raise SourceError(f"{name} {damaged(detail)}.") from error
