"""How much memory this process may use."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from featurestore._base.rows import Array
from featurestore._errors import TooLargeError

# A number of a range as a Python object, with the arrays that are made from it.
_RANGE_ITEM_BYTES = 64


@functools.cache
def machine_memory() -> float:
    """Return the host's memory in bytes, or the limit of a container or a job if that is lower."""
    if not hasattr(os, "sysconf"):
        return math.inf
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, cgroup_limit(Path("/proc/self")))


def range_array(numbers: range) -> Array:
    """Return a range as an array. One that cannot fit is refused at once."""
    # `len` overflows past 64 bits.
    if (numbers.stop - numbers.start) // numbers.step * _RANGE_ITEM_BYTES > machine_memory():
        raise TooLargeError(
            f"{numbers!r:.80} has too many numbers for this machine's memory. Check its end; for "
            "a run of rows, pass a slice."
        )
    # NumPy would make floats of an empty one.
    return np.asarray(numbers, None if numbers else np.int64)


def cgroup_limit(process: Path) -> float:
    """Return the lowest limit on the cgroups of the process that has this folder in /proc."""
    limit = math.inf
    with contextlib.suppress(OSError):
        for path in _limit_files(process):
            # A group without a limit has no such file, or one that says "max".
            with contextlib.suppress(OSError, ValueError):
                limit = min(limit, int(path.read_bytes()))
    return limit


def _limit_files(process: Path) -> Iterator[Path]:
    """Yield the files of the process's groups and of those above: SLURM limits a task's job."""
    groups: dict[str, PurePosixPath] = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, name = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(name))
    for line in os.fsdecode((process / "mountinfo").read_bytes()).split("\n")[:-1]:
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2":
            group, name = groups.get(""), "memory.max"
        elif kind == "cgroup" and "memory" in options.split(","):
            group, name = groups.get("memory"), "memory.limit_in_bytes"
        else:
            continue
        if group is not None:
            # A container mounts only its own part of the tree, and may name its groups from there.
            below = group.relative_to(root if group.is_relative_to(root) else "/")
            yield from (Path(mount, folder, name) for folder in (below, *below.parents))
