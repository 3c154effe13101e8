"""Sharing files between two stores by hard links. No shard is changed in place, so that is safe."""

import os
from collections.abc import Iterable, Iterator

from featurestore._base.arguments import format_size
from featurestore._errors import warn
from featurestore._format.schema import ArraySpec, index_keys
from featurestore._format.snapshot import Snapshot
from featurestore._storage import files

# The path of a file or folder, and the path that is to have the same contents.
Link = tuple[str, str]


def shard_links(source: Snapshot, target: Snapshot) -> Iterator[Link]:
    """Yield each shard that `target` lacks, from the array of the same id in `source`."""
    for original, array in _same_arrays(source, target):
        keys = ((original.shard_key(n), array.shard_key(n)) for n in range(array.shard_count))
        yield from _lacking(source, target, keys)


def index_links(sources: Iterable[Snapshot], target: Snapshot) -> list[Link]:
    """Return links to the search indexes of the target's arrays, from the first source with each.

    An index records the shards that it was built from, so it is safe beside any others.
    """
    originals: dict[str, str] = {}
    for source in sources:
        for original, array in _same_arrays(source, target):
            keys = (index_keys(each.name).values() for each in (original, array))
            for old, new in _lacking(source, target, zip(*keys, strict=True)):
                originals.setdefault(new, old)
    return [(old, new) for new, old in originals.items()]


def _same_arrays(source: Snapshot, target: Snapshot) -> list[tuple[ArraySpec, ArraySpec]]:
    originals = {array.id: array for array in source.arrays}
    return [(originals[array.id], array) for array in target.arrays if array.id in originals]


def _lacking(source: Snapshot, target: Snapshot, keys: Iterable[tuple[str, ...]]) -> Iterator[Link]:
    for old_key, new_key in keys:
        old, new = os.path.realpath(f"{source.location}/{old_key}"), f"{target.location}/{new_key}"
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
