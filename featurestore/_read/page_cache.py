"""Which columns to read past the page cache.

Data that cannot stay cached gains nothing from the cache. It only costs a copy, and evicts all else
on the machine, down to the labels and shard indices that are about to be needed again.
"""

from collections import Counter
from itertools import accumulate, compress

import numpy as np

from featurestore._base.memory import machine_memory
from featurestore._plan.budget import direct_read_bytes, equal_share
from featurestore._plan.items import ItemSnapshot
from featurestore._plan.plan import Plan

# The shares of the process's memory that the cache can have, and that small columns keep of it.
_CACHE_SHARE = 0.9
_SMALL_SHARE = 0.125
_SAMPLED_CHUNKS = 1024
# However many threads there are, each has some reads in flight. More than this gain nothing.
_LEAST_DIRECT_BYTES = 256 << 10
_MOST_DIRECT_BYTES = 8 << 20


def direct_reads(plan: Plan, memory: int, threads: int) -> dict[str, int]:
    """Return the columns to read directly, with the bytes that a thread may have in flight."""
    cache, sizes = machine_memory(), _stored_bytes(plan)
    if sizes.total() <= _CACHE_SHARE * cache or not plan.rows:
        return {}
    needed = {name: size * _share_of_chunks(plan, name) for name, size in sizes.items()}
    if sum(needed.values()) <= _CACHE_SHARE * cache:
        return {}
    by_size = sorted(needed, key=needed.__getitem__)
    totals = accumulate(map(needed.__getitem__, by_size))
    names = compress(by_size, (total > _SMALL_SHARE * cache for total in totals))
    size = equal_share(direct_read_bytes(memory), threads)
    return dict.fromkeys(names, min(max(size, _LEAST_DIRECT_BYTES), _MOST_DIRECT_BYTES))


def _stored_bytes(plan: Plan) -> Counter[str]:
    """Return the size of each column on local disks. A store that a view repeats counts once."""
    sizes: Counter[str] = Counter()
    snapshots = {part.location: part for part in plan.view.snapshots if not part.storage.is_remote}
    for snapshot in snapshots.values():
        columns = (snapshot.stored if isinstance(snapshot, ItemSnapshot) else snapshot).by_name
        sizes.update({n: columns[n].stored_bytes for n in plan.view.columns if n in columns})
    return sizes


def _share_of_chunks(plan: Plan, name: str) -> float:
    """Estimate the share of a column's chunks that hold any of the plan's rows."""
    rows, total = plan.stored_order.rows, int(plan.view.bounds[-1])
    size = plan.view.spec(name).chunk_rows
    starts = np.random.default_rng(0).integers(total, size=_SAMPLED_CHUNKS) // size * size
    return float(np.mean(rows.rank(np.minimum(starts + size, total - 1)) > rows.rank(starts)))
