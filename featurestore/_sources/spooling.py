"""A source's rows and attributes on their way into a store, which may be a temporary one."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from featurestore._base.arguments import listing
from featurestore._base.progress import progress_bar
from featurestore._errors import warn
from featurestore._format.meanings import check_meanings, joined_provenance
from featurestore._format.snapshot import Snapshot
from featurestore._plan.budget import source_memory
from featurestore._plan.view import View
from featurestore._sources.arrays import Viewed
from featurestore._sources.base import Batches, Source, batch_length
from featurestore._storage.local import PathLike
from featurestore._write.options import WriteOptions
from featurestore._write.transaction import Change, Transaction


def read_source(source: Source, options: WriteOptions, label: str, start: int = 0) -> Batches:
    """Yield a source's batches within its share of `memory`, and show progress."""
    batches = source.batches(start, replace(options, memory=source_memory(options.memory)))
    bar = progress_bar(label, source.count(), enabled=options.progress, initial=start)
    with contextlib.closing(batches), bar as advance:
        for batch in batches:
            yield batch
            advance(batch_length(batch))
            del batch


def adopted(store: Snapshot, offered: Mapping[str, Any], *, all_rows: bool) -> Snapshot:
    """Return the store with the attributes that it lacks, if they hold for `all_rows`.

    A warning names the others. The rows are right without them, unless they say what values mean.
    """
    of_columns = {name: value for name, value in store.attrs.items() if name in store.by_name}
    check_meanings(of_columns, offered, f"{store.location} and the new rows")
    attrs = dict(offered) | store.attrs if all_rows else store.attrs
    if lost := [name for name, value in offered.items() if (name, value) not in attrs.items()]:
        name = lost[0]
        ours = f"{attrs[name]!r:.80}" if name in attrs else "not set"
        warn(
            f"{store.location} keeps its own attrs, so {listing(lost, 6)} of the new data will not "
            f"be stored: {name!r} is {offered[name]!r:.80} there, and {ours} in the store. Check "
            "that the two belong together. fst.update_attrs changes the store's."
        )
    return replace(store, attrs=attrs)


def provenance_with(stored: Snapshot, source: Source) -> dict[str, Any]:
    """Return the provenance of columns that get a source's rows too, or refuse another model."""
    where = f"{stored.location} and the new rows"
    return {
        name: joined_provenance(stored.provenance(name), record, name, where)
        for name, record in source.provenance().items()
        if name in stored.by_name
    }


@contextlib.contextmanager
def spooled(source: Source, beside: PathLike, options: WriteOptions) -> Iterator[View]:
    """Yield a source as a view, through a temporary store unless it is one already."""
    if isinstance(source, Viewed):
        yield source.view
        return
    # With the precision, which lets files differ in dtype. Rounding again changes nothing.
    with Transaction.temporary(beside, replace(options, compression="fast")) as temporary:
        with contextlib.closing(read_source(source, options, "Reading")) as batches:
            temporary.write(batches)
        yield View.of(temporary.flush())


@contextlib.contextmanager
def conformed(source: Source, change: Change) -> Iterator[View]:
    """Yield a source as a view of some stored columns, with values as those would hold them."""
    like, options = View.of(change.state), change.options
    adopted(change.state, source.attrs(), all_rows=False)
    change.state = change.state.with_provenance(provenance_with(change.state, source))
    ragged = frozenset(name for name in like.columns if like.spec(name).is_ragged)
    with Transaction.temporary(like.location, options) as temporary:
        reading = read_source(source, replace(options, ragged=ragged), "Reading")
        with contextlib.closing(reading) as batches:
            first = list(itertools.islice(batches, 1))
            columns = [like.spec(name) for batch in first for name in batch]
            temporary.columns = replace(temporary.columns, verb="changed").at_shard(columns, 0)
            temporary.write(itertools.chain(first, batches))
        yield View.of(temporary.flush())
