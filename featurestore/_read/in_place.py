"""What the reader needs of files that are read where they lie. `_sources/in_place/` provides it."""

import abc
from collections.abc import Sequence
from typing import NoReturn

from featurestore._format.decoder import Output, Selection
from featurestore._format.schema import ArraySpec
from featurestore._read.chunks import Task


class InPlace(abc.ABC):
    """The `Storage` of such files. It has no keys, and so no tags, indexes or shards."""

    is_remote = False

    @abc.abstractmethod
    def tasks(self, spec: ArraySpec, selection: Selection, out: Output, direct: int) -> list[Task]:
        """Return tasks that put the selected rows into `out`. `direct` is as in `Located`."""

    @abc.abstractmethod
    def require_unchanged(self) -> None:
        """Raise StaleStoreError if any of the files has changed or gone."""

    @abc.abstractmethod
    def verify(self, specs: Sequence[ArraySpec]) -> None:
        """Check the files of these arrays against any checksums that reading leaves unchecked."""

    def open(self, key: str) -> NoReturn:
        raise FileNotFoundError(key)

    def list_folder(self, key: str) -> list[str]:
        return []

    def temporary_file(self, key: str, mark: str) -> NoReturn:
        raise PermissionError(key)

    def publish(self, file: str, key: str) -> NoReturn:
        raise PermissionError(key)
