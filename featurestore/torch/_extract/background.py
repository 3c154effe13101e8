"""Writing on a background thread while the caller's thread computes.

The model stays on the caller's thread, because autocast, the CUDA device and Ctrl-C belong to it.
"""

import contextvars
import functools
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from featurestore._format.history import History
from featurestore._format.snapshot import Snapshot
from featurestore._plan.identity import inherited_history
from featurestore._plan.view import View
from featurestore._sources.base import Batches, Source, SourceBatch
from featurestore._sources.ingest import ingest
from featurestore._storage.local import PathLike
from featurestore._write.options import WriteOptions

_END, _STOP = "end", "stop"


@dataclass
class Computed(Source):
    """A source of the dataset's `rows`, which are None for an iterable dataset."""

    rows: range | None
    identity: str | None
    compute: Callable[[range | None], Batches]
    made_by: Callable[[], Mapping[str, Any]]
    # The stored rows that the dataset is. Features of a whole store split as it does.
    view: View | None = None

    def count(self) -> int | None:
        return None if self.rows is None else len(self.rows)

    def fingerprint(self) -> str | None:
        return self.identity

    def provenance(self) -> Mapping[str, Any]:
        return self.made_by()

    def history(self, token: int) -> History | None:
        return None if self.view is None else inherited_history(self.view, token)

    def batches(self, start: int, options: WriteOptions) -> Batches:
        return self.compute(self.rows and self.rows[start:])


def ingest_in_background(path: PathLike, source: Computed, options: WriteOptions) -> Snapshot:
    """Like `ingest`, but each batch is written while the next is computed."""
    # From the writer: the rows that it lacks, again whenever it takes a batch; then _END.
    requests: queue.SimpleQueue[range | str | None] = queue.SimpleQueue()
    replies: queue.SimpleQueue[SourceBatch | str] = queue.SimpleQueue()

    def receive(rows: range | None) -> Batches:
        requests.put(rows)
        while not isinstance(batch := replies.get(), str):
            requests.put(rows)
            yield batch
            del batch
        if batch == _STOP:
            raise CancelledError

    write = functools.partial(ingest, path, replace(source, compute=receive), options)
    with ThreadPoolExecutor(1, thread_name_prefix="featurestore") as pool:
        try:
            written = pool.submit(contextvars.copy_context().run, lambda: write(label="Extracting"))
            written.add_done_callback(lambda _: requests.put(_END))
            if not isinstance(rows := requests.get(), str):
                with closing(source.compute(rows)) as batches:
                    for batch in batches:
                        replies.put(batch)
                        del batch
                        if requests.get() == _END:
                            break
            replies.put(_END)
        finally:
            # After an error, this has the writer commit what it holds and leave the rest undone.
            replies.put(_STOP)
    return written.result()
