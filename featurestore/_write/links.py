"""Sharing files between two stores by hard links. No shard is changed in place, so that is safe."""

import os
from collections.abc import Iterable, Iterator

from featurestore._base.arguments import format_size
from featurestore._errors import warn
from featurestore._format.snapshot import Snapshot
from featurestore._storage import files

# The path of a file or folder, and the path that is to have the same contents.
Link = tuple[str, str]


def shard_links(source: Snapshot, target: Snapshot) -> Iterator[Link]:
    """Yield each shard that `target` lacks, from the array of the same id in `source`."""
    originals = {array.id: array for array in source.arrays}
    for array in target.arrays:
        if (original := originals.get(array.id)) is not None:
            for number in range(array.shard_count):
                old = os.path.realpath(f"{source.location}/{original.shard_key(number)}")
                new = f"{target.location}/{array.shard_key(number)}"
                # A shard that is lost stays lost, for verify to report.
                if os.path.exists(old) and not os.path.exists(new):
                    yield old, new


def link(links: Iterable[Link], location: str) -> None:
    """Link files and whole folders, durably. Where links fail, say so, and then copy."""
    if unlinked := files.link_all(links):
        size = format_size(sum(os.path.getsize(old) for old, _ in unlinked))
        warn(
            f"{location}: this file system makes no hard links to the store's files, so this "
            f"copies {size}, and needs that much free space. Ctrl-C stops it and changes nothing."
        )
        files.copy_all(unlinked)
