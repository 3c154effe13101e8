"""How a shuffled epoch gains from threads, and the share of it that only one thread can do.

Wide and pooled features (see `features.py`) are tiled to 256 MB for each core, and to at least 1 GB
and at most 4 GB. They are stored with the default codec, and packed. Epochs of 256-row batches are
read from the page cache with the default `memory`, on 1, 2, 4, ... threads in turns. Fewer threads
read fewer rows, to save time. A figure is from the quickest turn.

"Serial" is the share that Amdahl's law needs to explain the speed-up. It also counts threads that
slow each other, through memory's bandwidth or a shared core, which shows as more CPU time for a GB.
"Serial, by idle cores" leaves that out: it is the share that explains how many cores were busy.
"Outside the kernel" is the share of CPU time that is not in the C kernel's calls, and so may hold
Python's lock. The aims are a speed-up of 1.8 on two threads, and a serial share under 5%.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import features
from harness import MB, machine, print_table

import featurestore as fst
from featurestore._base.threads import limit_threads, thread_count
from featurestore._format import kernel

GB = 1 << 30


class Epoch(NamedTuple):
    """All but the last are for a GB of rows."""

    seconds: float
    cpu_seconds: float
    system_seconds: float
    kernel_seconds: float
    page_faults: float
    waits: float
    first_batch_seconds: float


class TimedKernel:
    """Stands in for the kernel, and notes the CPU time of each call."""

    def __init__(self, native):
        self.native, self.seconds = native, []

    def __getattr__(self, name):
        function = getattr(self.native, name)

        def timed(*arguments):
            start = time.thread_time()
            result = function(*arguments)
            self.seconds.append(time.thread_time() - start)
            return result

        setattr(self, name, timed)
        return timed


def write(path, kind, compression, size):
    x, y = features.load(kind)
    with fst.writer(path, compression={"x": compression}, progress=False) as writer:
        for _ in range(-(-size // x.nbytes)):
            writer.append(x=x, y=y)
    return fst.open(path)


def epoch(store, threads, seed):
    kernel.native.seconds.clear()
    before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    with limit_threads(threads):
        batches = store.batches(256, shuffle=True, seed=seed)
        size = next(batches)["x"].nbytes
        first = time.perf_counter() - start
        size += sum(batch["x"].nbytes for batch in batches)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
    user, system, faults, waits = (
        getattr(after, field) - getattr(before, field)
        for field in ("ru_utime", "ru_stime", "ru_minflt", "ru_nvcsw")
    )
    totals = seconds, user + system, system, sum(kernel.native.seconds), faults, waits
    return Epoch(*(total * GB / size for total in totals), first)


def serial_share(speedup, threads):
    return f"{(threads / speedup - 1) / (threads - 1):.1%}" if threads > 1 else ""


def cells(threads, result, alone):
    speedup, busy = alone.seconds / result.seconds, result.cpu_seconds / result.seconds
    return {
        "Threads": threads,
        "GB/s": f"{1 / result.seconds:.2f}",
        "Speed-up": f"{speedup:.2f}",
        "Serial": serial_share(speedup, threads),
        "Busy cores": f"{busy:.2f}",
        "Serial, by idle cores": serial_share(busy, threads),
        "CPU s/GB": f"{result.cpu_seconds:.3f}",
        "In the system": f"{result.system_seconds / result.cpu_seconds:.0%}",
        "Outside the kernel": f"{1 - result.kernel_seconds / result.cpu_seconds:.1%}",
        "Page faults/GB": f"{result.page_faults:.0f}",
        "Waits/GB": f"{result.waits:.0f}",
        "First batch, ms": f"{1000 * result.first_batch_seconds:.0f}",
    }


def measure(store, counts, repeats):
    least = GB // store["x"][0].nbytes
    turns = {threads: [] for threads in counts}
    for seed in range(repeats):
        for threads in counts:
            rows = max(len(store) * 2 * threads // counts[-1], least)
            turns[threads].append(epoch(store.take(slice(rows)), threads, seed))
    rows = [cells(threads, min(turns[threads]), min(turns[1])) for threads in counts]
    print_table(list(rows[0]), [row.values() for row in rows])


def main():
    cores = thread_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=features.DATA, help="of features")
    parser.add_argument("--megabytes", type=int, default=min(max(256 * cores, 1024), 4096))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not kernel.in_use:
        parser.error(f"This measures the C kernel, but reading uses {kernel.describe()}.")
    features.DATA, kernel.native = options.folder, TimedKernel(kernel.native)
    counts = [*(1 << power for power in range((cores - 1).bit_length())), cores]
    for kind in ("wide", "pooled"):
        for compression in ("auto", "packed"):
            with tempfile.TemporaryDirectory() as folder:
                store = write(f"{folder}/store", kind, compression, options.megabytes * MB)
                print(f"{kind}, {store._view.spec('x').values.codec}:\n")
                measure(store, counts, options.repeats)
    print(f"Measured on {machine()}, with {kernel.describe()}.")


if __name__ == "__main__":
    main()
