"""Making, removing and restoring tags."""

import os
from dataclasses import replace

from featurestore._errors import CorruptStoreError, StoreExistsError
from featurestore._format.codecs import FormatError
from featurestore._format.metadata import ROOT_KEY
from featurestore._format.shard import ShardReader
from featurestore._format.snapshot import Snapshot
from featurestore._read.tags import (
    ORDER_KEY,
    TAGS,
    check_tag,
    open_tag,
    tag_order,
    unknown_tag_error,
)
from featurestore._storage import files
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._write.commit import commit, put
from featurestore._write.links import index_links, link, shard_links
from featurestore._write.options import WriteOptions
from featurestore._write.transaction import Change


def tag(path: PathLike, name: str, options: WriteOptions) -> Snapshot:
    """The tag's root comes last. Until then its folder is a leftover, which a writer clears."""
    check_tag(name)
    with Change(path, options) as change:
        store, order = change.state, tag_order(change.state.storage)
        tagged = replace(store, storage=LocalStorage(f"{store.location}/{TAGS}/{name}"))
        if taken := [other for other in order if other.casefold() == name.casefold()]:
            raise StoreExistsError(
                f"{store.location} already has the tag {taken[0]!r}. Choose another name, or "
                "remove that tag first with fst.untag."
            )
        if os.path.lexists(tagged.location):
            raise StoreExistsError(
                f"{tagged.location} holds files that are not part of a tag. Move them out, or "
                "choose another name."
            )
        with change.guard("make the tag"):
            link([*shard_links(store, tagged), *index_links([store], tagged)], store.location)
            put(tagged.storage, ORDER_KEY, b"%d" % (max(order.values(), default=0) + 1))
            commit(tagged, tagged.columns)
        return change.close()


def untag(path: PathLike, name: str, options: WriteOptions) -> Snapshot:
    """Remove the tag's root. Its other files go as leftovers, and a user's own stay."""
    check_tag(name)
    with Change(path, options) as change:
        if name not in tag_order(change.state.storage):
            raise unknown_tag_error(change.state, name)
        folder = f"{change.state.location}/{TAGS}/{name}"
        with change.guard("remove the tag"):
            # A link may lead to a store that is not this one's to delete.
            linked = os.path.islink(folder)
            files.remove(folder if linked else f"{folder}/{ROOT_KEY}")
            files.sync_folder(os.path.dirname(folder) if linked else folder)
        return change.close()


def restore(path: PathLike, name: str, options: WriteOptions) -> Snapshot:
    with Change(path, options) as change:
        tagged = open_tag(path, name)
        with change.guard("read the tag"):
            _check_shards(tagged)
        change.target.refuse_collisions(tagged)
        change.stage(tagged)
        change.state = replace(tagged, storage=change.state.storage)
        return change.close()


def _check_shards(tagged: Snapshot) -> None:
    """A tag that has lost shards must not take the place of a store that has its own."""
    for array in tagged.arrays:
        for number in range(array.shard_count):
            try:
                with ShardReader(tagged.storage, array, number):
                    pass
            except FormatError as error:
                raise CorruptStoreError(
                    f"{tagged.location}: column {array.name!r} of this tag is damaged: {error}. "
                    "Nothing was restored. verify() on the tag lists the damaged rows."
                ) from None
