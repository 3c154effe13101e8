"""Appending the samples whose keys a store lacks.

The keys say what is left to do, so a stopped run is continued from any dataset, a grown one too.
"""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterable
from dataclasses import replace

import numpy as np

from featurestore._errors import SchemaError, StoreNotFoundError
from featurestore._format.snapshot import Snapshot
from featurestore._read.opening import open_snapshot
from featurestore._sources.base import Batches
from featurestore._sources.ingest import ingest
from featurestore._storage.base import explain_failures, refuse_url
from featurestore._storage.local import LocalStorage, PathLike
from featurestore._storage.lock import WriteLock
from featurestore._write import alter, resume
from featurestore.torch._extract.background import Computed, ingest_in_background
from featurestore.torch._extract.collate import Group
from featurestore.torch._extract.job import Job
from featurestore.torch._extract.keys import Keys
from featurestore.torch._extract.model import leaving_no_trace
from featurestore.torch._extract.rank_parts import Parts, parts_folder, remove_other_parts
from featurestore.torch._extract.recheck import recheck

# The prefix of the subfolder that holds the ranks' parts.
_FOR_KEYS = "keys-"


def write_missing(job: Job, path: PathLike, on: str) -> Snapshot:
    """Call this on every rank. Rank 0 holds the lock from the lookup to the last commit."""
    refuse_url(path, 'mode="a"')
    job.ranks.gather(lambda: _lock(job, path))
    base = None
    with contextlib.suppress(StoreNotFoundError):
        base = open_snapshot(path)
    job = replace(job, base=base)
    options = replace(job.options, lock=False)
    keys = Keys(on, job.samples, base, options.memory)
    if job.samples.rows is None:
        source = Computed(None, None, lambda _: _of_iterable(job, keys), lambda: job.provenance)
        return ingest_in_background(path, source, options)

    identity = f"the samples whose {on!r} is new"
    # An unfinished run's rows, which the writer skips. It refuses any other unfinished job here.
    fingerprint = resume.fingerprint(identity, options)
    done = resume.Run.start(base, fingerprint, options).first_missing if base else 0
    missing = job.ranks.gather(lambda: {} if job.ranks.rank else keys.missing())[0]
    if not missing:
        with contextlib.closing(job.samples.batches([0], in_process=True)) as batches:
            _refuse_other_model(job, batches)
    job = replace(job, samples=job.samples.take(np.fromiter(missing.values(), np.int64)))

    def compute(rows: range | None) -> Batches:
        assert rows is not None
        return keys.verified(job.batches(rows), itertools.islice(missing, rows.start, None))

    source = Computed(job.samples.rows, job.identity, compute, lambda: job.provenance)
    name = f"{_FOR_KEYS}{job.fingerprint:.16}"
    job.ranks.gather(lambda: None if job.ranks.rank else remove_other_parts(path, _FOR_KEYS, name))
    if base and base.complete and not missing:
        if options.attrs:
            job.ranks.gather(
                lambda: None if job.ranks.rank else alter.update_attrs(path, options).rows
            )
        return open_snapshot(path)

    def continuing(rows: Computed) -> Computed:
        return replace(rows, rows=range(-done, len(missing)), identity=identity)

    parts = Parts(job, os.path.join(parts_folder(path), name), source)
    if job.ranks.size == 1 and not parts.starts():
        return ingest_in_background(path, continuing(source), options)
    job.ranks.gather(lambda: recheck(job, parts.stored(), f"Delete {parts.folder} to start again."))
    return parts.write(path, lambda rows: ingest(path, continuing(rows), options, label="Merging"))


def _lock(job: Job, path: PathLike) -> None:
    if job.options.lock and not job.ranks.rank:
        location = LocalStorage.at(path).location
        with explain_failures(location, "open the store for writing"):
            job.cleanup.callback(WriteLock(location).release)


def _of_iterable(job: Job, keys: Keys) -> Batches:
    def checked() -> Generator[list[Group], None, None]:
        with contextlib.closing(job.samples.batches(None)) as batches:
            first = next(batches)
            _refuse_other_model(job, [first])
            yield first
            yield from batches

    return job.computed(keys.only_missing(checked()))


def _refuse_other_model(job: Job, batches: Iterable[list[Group]]) -> None:
    """Check the model though no sample may be new. One is run only if the model seems another."""
    columns = job.forward.layers or (job.base.by_name if job.base else ())
    try:
        job.check_appendable({name: job.describe(name) for name in columns})
    except SchemaError:
        runner = job.runner
        with leaving_no_trace(job.forward.model):
            runner(next(iter(batches)))
        job.check_appendable(job.describe_columns())
