"""From a source into a transaction: the path that every `write`, import and extraction takes."""

import contextlib
import functools
import json
import shutil
from dataclasses import replace

from featurestore._base.arguments import format_size
from featurestore._errors import FeatureStoreError, StoreExistsError, warn
from featurestore._format.snapshot import Snapshot
from featurestore._read.opening import open_snapshot
from featurestore._sources import cluster
from featurestore._sources.base import Batches, Source
from featurestore._sources.spooling import adopted, provenance_with, read_source
from featurestore._storage.base import is_url, refuse_url
from featurestore._storage.local import PathLike
from featurestore._write import alter, resume
from featurestore._write.options import WriteOptions
from featurestore._write.transaction import Transaction


def ingest(
    path: PathLike, source: Source, options: WriteOptions, *, label: str = "Writing"
) -> Snapshot:
    """Write a source. One with a fingerprint resumes its earlier run; others are atomic."""
    if options.mode != "x":
        refuse_url(path, f'mode="{options.mode}"')
    fingerprint = resume.fingerprint(source.fingerprint(), options)
    if (finished := _finished(path, fingerprint, options)) is not None:
        return _with_attrs(finished, options)
    with Transaction.begin(path, options, fingerprint, resumable=source.resumes) as transaction:
        assert transaction.run is not None
        state, start = transaction.state, transaction.run.first_missing
        transaction.provenance = source.provenance
        if state.rows > start:
            transaction.provenance = functools.partial(provenance_with, state, source)
            transaction.provenance()
        offered = {name: own for name, own in source.attrs().items() if name not in options.attrs}
        transaction.state = adopted(state, offered, all_rows=state.rows <= start)
        # An append need not repeat which columns are ragged, and sources have to know.
        ragged = options.ragged | {column.name for column in state.columns if column.is_ragged}
        read = functools.partial(read_source, options=replace(options, ragged=ragged), label=label)
        if isinstance(source, cluster.Clustered) and not state.columns:
            cluster.write(transaction, source, read)
        else:
            with contextlib.closing(read(source, start=start)) as batches:
                transaction.write(_minding_the_disk(batches, source, transaction))
        history = source.history(transaction.target.claim.author)
        if history is not None and history.rows == transaction.rows:
            transaction.state = replace(transaction.state, history=history)
        return transaction.close()


def _finished(path: PathLike, fingerprint: str | None, options: WriteOptions) -> Snapshot | None:
    """Look without the lock, so that a finished store may lie where this user cannot write."""
    if fingerprint is not None and options.mode == "x":
        with contextlib.suppress(FeatureStoreError):
            earlier = open_snapshot(path, options.storage_options)
            if earlier.complete and resume.is_own(earlier, fingerprint):
                return earlier
    return None


def _with_attrs(finished: Snapshot, options: WriteOptions) -> Snapshot:
    if json.dumps(finished.attrs | options.attrs) == json.dumps(finished.attrs):
        return finished
    if is_url(finished.location):
        raise StoreExistsError(
            f"{finished.location} already holds these rows with other attrs, and a store on an "
            "object store is never changed. Write to another prefix, or leave out attrs=."
        )
    return alter.update_attrs(finished.location, options)


def _minding_the_disk(batches: Batches, source: Source, transaction: Transaction) -> Batches:
    """Warn once the first rows show that the rest is unlikely to fit on the disk."""
    assert transaction.run is not None
    base = transaction.run.base
    for batch in batches:
        yield batch
        if (rows := transaction.rows - base.rows) and not base.storage.is_remote:
            if (count := source.count()) is None:
                # As if the files held their rows uncompressed, as those of arrays and pickles do.
                size = sum(getattr(value, "nbytes", 0) for value in batch.values())
                count = size and (source.input_bytes() or 0) * rows // size
            left = count - transaction.run.first_missing - rows
            needed = left * transaction.columns.stored_row_bytes()
            if needed > (free := shutil.disk_usage(base.location).free):
                warn(
                    f"{transaction.target.location}: the rows still to come need about "
                    f"{format_size(needed)}, judged by the first, and the disk has "
                    f"{format_size(free)} free. Make room, write to another disk, or store less "
                    "with precision=."
                )
            del batch
            break
        del batch
    yield from batches
