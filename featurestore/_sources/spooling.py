"""A source as a view, so that its rows can be read in any order."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

from featurestore._base.progress import progress_bar
from featurestore._plan.budget import source_memory
from featurestore._plan.view import View
from featurestore._sources.arrays import Viewed
from featurestore._sources.attrs import adopted
from featurestore._sources.base import Batches, Source, batch_length
from featurestore._storage.local import PathLike
from featurestore._write.options import WriteOptions
from featurestore._write.transaction import Transaction


def read_source(source: Source, options: WriteOptions, label: str, start: int = 0) -> Batches:
    """Yield a source's batches within its share of `memory`, and show progress."""
    batches = source.batches(start, replace(options, memory=source_memory(options.memory)))
    bar = progress_bar(label, source.count(), enabled=options.progress, initial=start)
    with contextlib.closing(batches), bar as advance:
        for batch in batches:
            yield batch
            advance(batch_length(batch))
            del batch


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
def conformed(
    source: Source, like: View, beside: PathLike, options: WriteOptions
) -> Iterator[View]:
    """Yield a source as a view of some columns of `like`, with values as they would hold them."""
    adopted(like.snapshots[0], source.attrs(), all_rows=False)
    ragged = frozenset(name for name in like.columns if like.spec(name).is_ragged)
    with Transaction.temporary(beside, options) as temporary:
        reading = read_source(source, replace(options, ragged=ragged), "Reading")
        with contextlib.closing(reading) as batches:
            first = list(itertools.islice(batches, 1))
            columns = [like.spec(name) for batch in first for name in batch]
            temporary.columns = replace(temporary.columns, verb="changed").at_shard(columns, 0)
            temporary.write(itertools.chain(first, batches))
        yield View.of(temporary.flush())
