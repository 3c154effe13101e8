"""One model from all the workers of a dask cluster, each with external memory for its rows."""

import threading
import uuid
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

import xgboost as xgb
from xgboost.collective import CommunicatorContext
from xgboost.tracker import RabitTracker

from featurestore._base.interrupts import check_interrupt, defer_interrupts
from featurestore._base.optional import is_instance
from featurestore._base.progress import progress_bar
from featurestore._base.threads import limit_threads
from featurestore._compute.data import Data
from featurestore._compute.passes import Opaque, partition_bounds
from featurestore._errors import ArgumentError, ArgumentTypeError, WorkerError
from featurestore.xgboost._cache import cache_parent
from featurestore.xgboost._worker import Fold, Training

_POLL_SECONDS = 0.2
# How long workers may take to join, and to give up after another has failed.
_JOIN_SECONDS, _GRACE_SECONDS = 300, 10


def check_client(client: Any, data: Data) -> None:
    if not is_instance(client, "distributed", "Client"):
        raise ArgumentTypeError(f"client must be a distributed.Client, not {client!r:.60}.")
    if "qid" in data:
        raise ArgumentError("Ranking with qid trains on one machine. Leave client out.")
    if not client.nthreads():
        raise ArgumentError("The cluster has no workers yet. Call client.wait_for_workers first.")


def run_on_cluster(client: Any, training: Training, threads: int) -> Any:
    """Train on a partition of the rows at each worker. `threads` of 0 means all that it has."""
    from distributed import Lock

    # Two trainings at once could each hold some workers, and wait for the rest for ever.
    with (
        client.as_current(),
        Lock("featurestore-xgboost", scheduler_rpc=client.scheduler, loop=client.loop),
        # Ctrl-C waits for `_watch`, so that whatever was started on the cluster is also stopped.
        defer_interrupts(),
    ):
        cores = client.nthreads()
        # Every worker needs rows of every matrix.
        fewest = min(map(len, training.all_data))
        workers = sorted(cores)[:fewest]
        partitions = _partitions(
            training, [threads if threads > 0 else cores[worker] for worker in workers]
        )
        checks = [
            client.submit(_check, partition, workers=[worker], pure=False)
            for worker, partition in zip(workers, partitions, strict=True)
        ]
        _watch(client, checks, workers)
        # All must cache the same histograms, or they would exchange different ones.
        caps = [cap for cap in client.gather(checks) if cap]
        params = min(caps, key=lambda cap: list(cap.values()), default={}) | training.params
        name = f"featurestore-xgboost-{uuid.uuid4().hex}"
        # The scheduler hosts the tracker: every worker can reach it, but maybe not this process.
        address = client.run_on_scheduler(_start_tracker, name, len(workers))
        futures = [
            client.submit(
                _work, partition, params, address, rank, name, workers=[worker], pure=False
            )
            for rank, (worker, partition) in enumerate(zip(workers, partitions, strict=True))
        ]
        try:
            shown = training.settings.progress
            with progress_bar("Boosting", training.rounds, enabled=shown, unit="rounds") as advance:
                _watch(client, futures, workers, name, advance)
            return futures[0].result()
        finally:
            _clean_up(client, name, futures, workers, training.settings.cache_dir)


def _partitions(training: Training, threads: list[int]) -> list[Opaque]:
    def split(data: Data) -> list[Data]:
        bounds = partition_bounds(len(data), len(threads))
        return [data.partition(start, stop) for start, stop in pairwise(bounds)]

    def divide(fold: Fold) -> list[Fold]:
        evals = [(data and split(data), name) for data, name in fold.evals]
        return [
            Fold(data, [(each[rank] if each else None, name) for each, name in evals], fold.grid)
            for rank, data in enumerate(split(fold.data))
        ]

    settings = replace(training.settings, progress=False)
    return [
        Opaque(replace(training, folds=folds, settings=replace(settings, threads=count)))
        for count, *folds in zip(threads, *map(divide, training.folds), strict=True)
    ]


def _watch(
    client: Any, futures: list[Any], workers: list[str], name: str = "", advance: Any = None
) -> None:
    """Wait for tasks that are tied to workers. dask itself would wait for a dead one to return."""
    done = 0
    while not _wait(futures, _POLL_SECONDS):
        check_interrupt()
        _require_alive(client, workers)
        if any(future.status not in ("pending", "finished") for future in futures):
            # The others fail in turn, and one of them may have the error that says why.
            _wait([f for f in futures if f.status != "lost"], _GRACE_SECONDS / 5)
            break
        if advance is not None:
            now = client.get_metadata([name], 0)
            advance(now - done)
            done = now
    errors = [future.exception() for future in futures if future.status == "error"]
    for error in errors:
        if not isinstance(error, xgb.core.XGBoostError):
            raise error
    if any(future.status != "finished" for future in futures):
        _require_alive(client, workers)
        reason = errors[0] if errors else "its task was cancelled"
        raise WorkerError(f"Training failed on a worker: {reason}") from next(iter(errors), None)


def _wait(futures: list[Any], seconds: float) -> bool:
    from distributed import wait

    with suppress(TimeoutError):
        wait(futures, timeout=seconds)
        return True
    return False


def _require_alive(client: Any, workers: list[str]) -> None:
    if dead := set(workers) - set(client.nthreads()):
        raise WorkerError(
            f"The worker at {min(dead)} died during training, and xgboost cannot go on without its "
            "rows. If it ran out of memory, lower memory= or max_bin. Then train again."
        )


def _clean_up(
    client: Any, name: str, futures: list[Any], workers: list[str], cache_dir: Any
) -> None:
    """Stop the workers that still train, and give them time to remove their caches."""
    with suppress(OSError, KeyError):
        alive = [worker for worker in workers if worker in client.nthreads()]
        if alive:
            client.run(_stop, name, workers=alive, on_error="ignore")
        _wait([f for f, w in zip(futures, workers, strict=True) if w in alive], _GRACE_SECONDS)
        client.cancel(futures)
        client.run_on_scheduler(_free_tracker, name)
        if 0 < len(alive) < len(workers):
            client.run(cache_parent, cache_dir, workers=alive, on_error="ignore")


# The rest runs on the scheduler and the workers, which keep these by the name of the training.
_trackers: dict[str, RabitTracker] = {}
_stopped: set[str] = set()


def _check(partition: Opaque) -> Any:
    return partition.value.check()


def _start_tracker(name: str, count: int, dask_scheduler: Any) -> dict[str, Any]:
    address = urlsplit(dask_scheduler.address)
    host = "127.0.0.1" if address.scheme == "inproc" else address.hostname
    tracker = RabitTracker(count, host, sortby="task", timeout=_JOIN_SECONDS)
    tracker.start()
    _trackers[name] = tracker
    return tracker.worker_args()


def _stop(name: str) -> None:
    _stopped.add(name)


def _free_tracker(name: str, dask_scheduler: Any) -> None:
    def free(tracker: RabitTracker) -> None:
        with suppress(xgb.core.XGBoostError):
            tracker.free()

    dask_scheduler.task_metadata.pop(name, None)
    # Freeing waits for the tracker's thread, which must not hold up the scheduler.
    if (tracker := _trackers.pop(name, None)) is not None:
        threading.Thread(target=free, args=(tracker,), daemon=True).start()


def _work(
    partition: Opaque, params: dict[str, Any], address: dict[str, Any], rank: int, name: str
) -> Any:
    from distributed import worker_client

    training, done = replace(partition.value, params=params), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if name in _stopped:
            raise WorkerError("The training was stopped.")
        if rank == 0:
            client.set_metadata([name], done)

    # It gives up its place on the worker, since persisted blocks come through other tasks.
    with worker_client() as client, limit_threads(training.settings.threads):
        result = training.run(CommunicatorContext(**address, dmlc_task_id=f"{rank:06}"), advance)
    return result if rank == 0 else None
