"""From a source into a transaction: the path that every `write`, import and extraction takes."""

import contextlib
import functools
import json
import shutil
from dataclasses import replace

from featurestore._base.arguments import format_size, listing
from featurestore._base.rows import dense
from featurestore._errors import FeatureStoreError, SchemaError, warn
from featurestore._format.snapshot import Snapshot
from featurestore._ingest import cluster
from featurestore._ingest.arrays import Viewed
from featurestore._ingest.base import Batches, Source
from featurestore._ingest.shuffle import Shuffled
from featurestore._ingest.spooling import read_source, spooled
from featurestore._plan.view import View
from featurestore._read.keys import check_distinct, locate
from featurestore._read.opening import open_snapshot
from featurestore._read.rows import read
from featurestore._read.scan import check_labels
from featurestore._storage.base import is_url, refuse_url
from featurestore._storage.local import PathLike
from featurestore._write import alter, resume
from featurestore._write.options import WriteOptions
from featurestore._write.transaction import Change, Transaction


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
        transaction.provenance = source.provenance
        state, start = transaction.state, transaction.run.first_missing
        if not state.rows:
            transaction.state = replace(state, attrs=dict(source.attrs()) | state.attrs)
        if isinstance(source, Shuffled):
            source = replace(source, uniform=transaction.target.claim.uniform_shuffle)
        read = functools.partial(read_source, options=options, label=label)
        if isinstance(source, cluster.Clustered) and not state.columns:
            cluster.write(transaction, source, read)
        else:
            with contextlib.closing(read(source, start=start)) as batches:
                transaction.write(_minding_the_disk(batches, source, transaction))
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
    if not is_url(finished.location):
        return alter.update_attrs(finished.location, options)
    warn(
        f"{finished.location} already holds these rows with other attrs, and keeps those, since a "
        "store on an object store is never changed. For the new attrs, write to another prefix."
    )
    return finished


def _minding_the_disk(batches: Batches, source: Source, transaction: Transaction) -> Batches:
    """Warn once the first rows show that the rest is unlikely to fit on the disk."""
    assert transaction.run is not None
    base, location = transaction.run.base, transaction.target.location
    for batch in batches:
        yield batch
        del batch
        if transaction.rows > base.rows:
            break
    else:
        return
    if not is_url(location) and (count := source.count()) is not None:
        left = count - transaction.run.first_missing - (transaction.rows - base.rows)
        needed = left * transaction.columns.stored_row_bytes()
        if needed > (free := shutil.disk_usage(transaction.state.location).free):
            warn(
                f"{location}: the {left:,} rows still to come need about {format_size(needed)}, "
                f"judged by the first, and the disk has {format_size(free)} free. Make room, write "
                "to another disk, or store less with precision=."
            )
    yield from batches


def add_columns(
    path: PathLike, source: Source, options: WriteOptions, *, on: str | None, overwrite: bool
) -> Snapshot:
    with Change(path, options) as change, contextlib.ExitStack() as stack:
        stored, change.provenance = change.state, source.provenance
        if on is not None:
            View.of(stored).spec(on)
            values = stack.enter_context(spooled(source, path, options))
            source = Viewed(_joined(View.of(stored), values, on, options.memory))
        if (count := source.count()) not in (None, stored.rows):
            raise alter.length_error(stored, f"{count:,}")
        batches = stack.enter_context(contextlib.closing(read_source(source, options, "Adding")))
        return alter.add(change, batches, overwrite=overwrite)


def _joined(stored: View, values: View, on: str, memory: int) -> View:
    """Return the new values, in the order of the stored rows that have the same keys."""
    where = f"The new values for {stored.location}"
    if on not in values.columns or len(values.columns) < 2:
        raise SchemaError(
            f"{where} need the key column {on!r} and at least one other, but have "
            f"{listing(values.columns)}. If the key is a DataFrame's index, call reset_index()."
        )
    for view, name in ((values, where), (stored, stored.location)):
        check_labels(view, on, "on")
        keys = dense(read(view.select([on]))[on]).ravel()
        check_distinct(keys, on, name)
    positions = locate(values, on, keys, memory, where=where)
    return values.take(positions).select(name for name in values.columns if name != on)
