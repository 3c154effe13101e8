"""Where the columns of some files lie, from their headers alone."""

import itertools
import os
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

from featurestore._base.threads import ordered_map
from featurestore._sources.file_errors import blaming
from featurestore._sources.files import Files, reading_threads, until_it_waits
from featurestore._sources.in_place.forms import Address, address_of
from featurestore._storage.files import BINARY
from featurestore._write.options import WriteOptions

# A header of up to this size is compared with earlier ones, which is far quicker than parsing it.
_HEAD_BYTES = 2048
_FILES_A_TASK = 64


class Record(NamedTuple):
    """Each column's arrays, or None if they cannot be read at random."""

    rows: int
    columns: dict[str, list[Address] | None]
    # The columns in which each array is one row. In the others it is a batch.
    single: frozenset[str]


def survey(files: Files, options: WriteOptions) -> Generator[tuple[int, Record], None, None]:
    """Yield every record, with the number of its file."""
    # By a file's size and the length of its archive's name: a header, and the record that it gave.
    known: dict[tuple[int, int], tuple[bytes, Record]] = {}
    count = len(files.listing.paths)

    def records(index: int) -> list[Record]:
        path = files.listing.paths[index]
        name_bytes, head = _head(path) if count > _FILES_A_TASK else (0, b"")
        key = files.listing.sizes[index], name_bytes
        if key in known and head.startswith(known[key][0]):
            return [known[key][1]]
        parsed = []
        with blaming(files.listing.name(index)), closing(files.records(index, options)) as stream:
            for columns, rows in stream:
                parsed.append(_record(columns, rows, path, files.stacks))
                files.require_last(stream)
        if len(parsed) == 1 and (header := _whole_header(head, name_bytes, parsed[0])):
            known[key] = header, parsed[0]
        return parsed

    def in_group(group: range) -> list[tuple[int, Record]]:
        return [(index, record) for index in group for record in records(index)]

    # The first file goes alone, as it mostly decides whether the rest is worth reading.
    yield from in_group(range(1))
    groups = (range(n, min(n + _FILES_A_TASK, count)) for n in range(1, count, _FILES_A_TASK))
    with closing(ordered_map(in_group, groups, reading_threads())) as tasks:
        for group in itertools.chain(until_it_waits(in_group, groups), tasks):
            yield from group


def _record(columns: dict[str, Any], rows: int, path: str, stack: bool) -> Record:
    addresses: dict[str, list[Address] | None] = {}
    single = set()
    for name, leaf in columns.items():
        is_list = isinstance(leaf, list | tuple) and not stack
        each = (address_of(item, path) for item in (leaf if is_list else [leaf]))
        arrays = list(filter(None, itertools.takewhile(bool, each)))
        addresses[name] = arrays if len(arrays) == (len(leaf) if is_list else 1) else None
        single |= {name} if stack or is_list else set()
    return Record(rows, addresses, frozenset(single))


def _head(path: str) -> tuple[int, bytes]:
    """Return a file's first bytes. torch names a zip's members after the file, which is left out.

    Whatever fails here fails again when the file is parsed, and is explained there.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | BINARY)
        try:
            head = os.read(descriptor, _HEAD_BYTES)
        finally:
            os.close(descriptor)
    except OSError:
        return 0, b""
    if not head.startswith(b"PK"):
        return 0, head
    first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    if not first_member.endswith(b"/data.pkl"):
        return 0, head
    folder = first_member.removesuffix(b"data.pkl")
    return len(folder), head.replace(folder, bytes(len(folder)))


def _whole_header(head: bytes, name_bytes: int, record: Record) -> bytes | None:
    """Return the bytes before the first values, if any file of that size with them is laid out so.

    That holds for `.npy` and safetensors, and for the first tensor of a `.pt` file.
    """
    if None in record.columns.values():
        return None
    offsets = [a.offset for addresses in record.columns.values() for a in addresses or ()]
    is_described = name_bytes or head.startswith(b"\x93NUMPY") or head[8:10] == b'{"'
    end = max(offsets, default=0) if name_bytes else min(offsets, default=0)
    return head[:end] if is_described and 0 < end <= len(head) else None
