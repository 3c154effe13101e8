"""What the benchmarks share: a fresh process for each measurement, peak memory, and tables."""

import concurrent.futures
import multiprocessing
import os
import platform
import re
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MB = 1 << 20


def in_fresh_process(function, *args, **kwargs):
    """Call a module-level function in a new interpreter, and return its result."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(function, *args, **kwargs).result()


def _status_mb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@dataclass
class Measurement:
    seconds: float = 0.0
    # The peak of resident memory, and how far that is above the level at the start.
    peak_mb: float = 0.0
    added_mb: float = 0.0


@contextmanager
def measure():
    """Time a block and find its peak memory. Import libraries first. Linux only."""
    result = Measurement()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = _status_mb("VmRSS"), time.perf_counter()
    yield result
    result.seconds = time.perf_counter() - start
    result.peak_mb = _status_mb("VmHWM")
    result.added_mb = result.peak_mb - before


def _files(folder):
    return [file for file in Path(folder).rglob("*") if file.is_file()]


def size_on_disk(folder):
    return sum(file.stat().st_size for file in _files(folder))


def evict(folder):
    """Drop a folder's files from the page cache."""
    for file in _files(folder):
        descriptor = os.open(file, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / (1 << 30)
    return (
        f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}, "
        f"{memory:.0f} GB of memory, Python {platform.python_version()}"
    )


def print_table(header, rows):
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
