"""The arrays of a Store that was opened in place, and the files that they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from featurestore._format.decoder import Output, Selection
from featurestore._format.schema import ArraySpec
from featurestore._read.chunks import Task
from featurestore._read.in_place import InPlace
from featurestore._sources.formats import ZIP, format_of
from featurestore._sources.formats.archive import Archive
from featurestore._sources.in_place.arrays import FileArray, HeldArray, Stamps


@dataclass(frozen=True)
class FileStorage(InPlace):
    location: str
    # The `ArraySpec.id` of each array. It is a hash of the files' stamps, or of the held values.
    ids: tuple[bytes, ...]
    arrays: tuple[FileArray | HeldArray, ...] = field(compare=False)
    # Those of tables and of other held columns too.
    files: tuple[Stamps, ...] = field(compare=False)

    def tasks(self, spec: ArraySpec, selection: Selection, out: Output, direct: int) -> list[Task]:
        return self.arrays[self.ids.index(spec.id)].tasks(spec, selection, out, direct)

    def require_unchanged(self) -> None:
        for files in self.files:
            for number in range(len(files.paths)):
                files.require_unchanged(number)

    def verify(self, specs: Sequence[ArraySpec]) -> None:
        """A zip has one checksum for each array, which takes a pass in the file's own order."""
        self.require_unchanged()
        arrays = (self.arrays[self.ids.index(spec.id)] for spec in specs)
        for files in dict.fromkeys(a.files for a in arrays if isinstance(a, FileArray)):
            for number in range(len(files.paths)):
                with files.reading(number) as path:
                    if format_of(path) is ZIP:
                        with open(path, "rb") as file, Archive(file) as archive:
                            for name in archive.members:
                                archive.span(name).verify()
