"""How a job that is run again knows its own work, on a disk or an object store.

A job is an import or an extraction: rows that come in the same order every time. Its fingerprint is
kept as the `Origin` of the store that it writes, and a rerun continues after the committed rows.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

from featurestore._errors import StoreExistsError
from featurestore._format.snapshot import Origin, Snapshot
from featurestore._write.options import WriteOptions


def fingerprint(identity: str | None, options: WriteOptions) -> str | None:
    """Return the fingerprint of the job that stores a source of this identity."""
    if identity is None:
        return None
    return hashlib.sha256(ascii((identity, options.describe_layout())).encode()).hexdigest()


def is_own(snapshot: Snapshot, fingerprint: str | None) -> bool:
    """Whether all of a store's rows come from the job with this fingerprint."""
    origin = snapshot.origin
    return origin is not None and (origin.fingerprint, origin.first_row) == (fingerprint, 0)


def has_unfinished_job(snapshot: Snapshot) -> bool:
    origin = snapshot.origin
    return origin is not None and not snapshot.complete and snapshot.rows > origin.first_row


def refuse_unfinished_job(snapshot: Snapshot, action: str) -> None:
    """A job resumes by counting rows, so nothing may change what it has written so far."""
    if has_unfinished_job(snapshot):
        raise StoreExistsError(
            f"{snapshot.location} holds an unfinished import or extraction, which could not be "
            f"continued after {action}. Nothing was changed. Run it again to finish it; or copy "
            "its rows so far with fst.write(new_path, fst.open(path)), and change the copy."
        )


@dataclass(frozen=True)
class Run:
    """One run of appends to `base`: a job's, which has an `origin`, or else anyone's."""

    base: Snapshot
    origin: Origin | None

    @classmethod
    def start(cls, base: Snapshot, fingerprint: str | None, options: WriteOptions) -> Self:
        if fingerprint is None:
            return cls(base, None)
        earlier = base.origin
        again = base.complete and options.mode == "a"
        if earlier is not None and earlier.fingerprint == fingerprint and not again:
            return cls(base, earlier)
        if has_unfinished_job(base):
            raise StoreExistsError(
                f"{base.location} holds an unfinished run with other inputs or options, which "
                'these rows would not continue. Finish that run first, or pass mode="w" to start '
                "again."
            )
        return cls(base, Origin(fingerprint, base.rows))

    @property
    def first_missing(self) -> int:
        """The first row of the source that the store lacks."""
        return self.base.rows - self.origin.first_row if self.origin else 0

    def marked(self, snapshot: Snapshot, *, last: bool) -> Snapshot:
        """Return a snapshot with the `origin` and `complete` that this run commits it with."""
        origin = self.origin
        if origin is not None:
            origin = replace(origin, columns=origin.columns or tuple(snapshot.by_name))
        elif snapshot.rows == self.base.rows:
            # With no row added, another's job is as finished or unfinished as it was.
            if has_unfinished_job(self.base):
                return replace(snapshot, origin=self.base.origin, complete=False)
            origin = self.base.origin if last and self.base.complete else None
        return replace(snapshot, origin=origin, complete=last)
