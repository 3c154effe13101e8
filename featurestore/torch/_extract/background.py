"""Writing on a background thread while the caller's thread computes.

The model stays on the caller's thread, because autocast, the CUDA device and Ctrl-C belong to it.
"""

import contextvars
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from featurestore._format.snapshot import Snapshot
from featurestore._sources.base import Batches, Source, SourceBatch
from featurestore._sources.ingest import ingest
from featurestore._storage.local import PathLike
from featurestore._write.options import WriteOptions

_END, _STOP = "end", "stop"


@dataclass
class Computed(Source):
    """Rows from a function, which takes the first row that is wanted."""

    rows: int | None
    identity: str | None
    compute: Callable[[int], Batches]
    made_by: Callable[[], Mapping[str, Any]]

    def count(self) -> int | None:
        return self.rows

    def fingerprint(self) -> str | None:
        return self.identity

    def provenance(self) -> Mapping[str, Any]:
        return self.made_by()

    def batches(self, start: int, options: WriteOptions) -> Batches:
        return self.compute(start)


def ingest_in_background(path: PathLike, source: Computed, options: WriteOptions) -> Snapshot:
    """Like `ingest`, but each batch is written while the next is computed."""
    # From the writer: the first row that it lacks, again whenever it takes a batch; then None.
    requests: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    replies: queue.SimpleQueue[SourceBatch | str] = queue.SimpleQueue()

    def receive(start: int) -> Batches:
        requests.put(start)
        while not isinstance(batch := replies.get(), str):
            requests.put(start)
            yield batch
            del batch
        if batch == _STOP:
            raise CancelledError

    queued = replace(source, compute=receive)
    with ThreadPoolExecutor(1, thread_name_prefix="featurestore") as pool:
        try:
            context = contextvars.copy_context()
            written = pool.submit(
                context.run, lambda: ingest(path, queued, options, label="Extracting")
            )
            written.add_done_callback(lambda _: requests.put(None))
            if (start := requests.get()) is not None:
                with closing(source.compute(start)) as batches:
                    for batch in batches:
                        replies.put(batch)
                        del batch
                        if requests.get() is None:
                            break
            replies.put(_END)
        finally:
            # After an error, this has the writer commit what it holds and leave the rest undone.
            replies.put(_STOP)
    return written.result()
