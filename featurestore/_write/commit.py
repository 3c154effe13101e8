"""The last steps of a commit: each array's metadata, then the root, which shows the rows."""

import secrets
from collections.abc import Iterable

from featurestore._format.arrays import array_documents
from featurestore._format.metadata import ROOT_KEY, encode_document, encode_root
from featurestore._format.schema import ColumnSpec
from featurestore._format.snapshot import Snapshot
from featurestore._storage import files
from featurestore._storage.base import Storage


def commit(snapshot: Snapshot, changed: Iterable[ColumnSpec] = ()) -> None:
    """Make `snapshot` the state of its store. Its shards must be published already."""
    root = encode_root(snapshot)
    write_array_metadata(snapshot.storage, changed)
    put(snapshot.storage, ROOT_KEY, root)


def write_array_metadata(storage: Storage, columns: Iterable[ColumnSpec]) -> None:
    for column in columns:
        for name, document in array_documents(column).items():
            put(storage, f"{name}/{ROOT_KEY}", encode_document(document))


def put(storage: Storage, key: str, data: bytes) -> None:
    file = storage.temporary_file(key, secrets.token_hex(8))
    files.write_at(file, 0, [data], final=True)
    storage.publish(file, key)
