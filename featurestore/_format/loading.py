"""Many chunks from open shards into one array, with as little Python for each as can be.

Every call that releases the GIL may have to wait for it afterwards, and Python between those calls
holds up the other threads. So each step here is taken for all the chunks at once.
"""

import operator
from collections.abc import Mapping, Sequence
from itertools import accumulate, compress, groupby, pairwise, repeat

import numpy as np

from featurestore._base.rows import Array
from featurestore._format.codecs import FormatError, crc32c, headroom
from featurestore._format.schema import ArraySpec
from featurestore._format.shard import ShardReader
from featurestore._storage.base import Read


def load_chunks(
    spec: ArraySpec, shards: Mapping[int, ShardReader], chunks: Sequence[int], out: Array
) -> None:
    """Check chunks, given in any order, and decode each into its row of `out`."""
    count, per_shard = len(chunks), spec.shard_chunks
    sizes: list[int] = []
    listed: list[int] = []
    # The shard and offset of each stretch of neighbours, and its first place in `chunks`.
    runs: list[tuple[int, int, int]] = []
    for number, group in groupby(chunks, lambda chunk: chunk // per_shard):
        offsets, more, sums = shards[number].trailer.locate([chunk % per_shard for chunk in group])
        ends = [-1, *map(operator.add, offsets, more)]
        places = range(len(sizes), count)
        runs += compress(zip(repeat(number), offsets, places), map(operator.ne, offsets, ends))
        sizes += more
        listed += sums

    # The chunks go end to end without their checksums, and raw ones straight to their places.
    direct = spec.codec.is_raw and not spec.is_text
    if direct and set(sizes) != {spec.chunk_bytes + 4}:
        raise FormatError("a chunk has the wrong size")
    bounds = list(
        accumulate([size - 4 for size in sizes], initial=0 if direct else headroom(count))
    )
    memory = (out.reshape(-1) if direct else np.empty(bounds[-1], np.uint8)).data
    bodies = [memory[start:stop] for start, stop in pairwise(bounds)]
    endings = memoryview(bytearray(4 * count))
    buffers = [memory] * (2 * count)
    buffers[::2], buffers[1::2] = bodies, [endings[at : at + 4] for at in range(0, 4 * count, 4)]
    reads: dict[int, list[Read]] = {number: [] for number in shards}
    for (number, offset, first), (_, _, stop) in pairwise([*runs, (0, 0, count)]):
        length = bounds[stop] - bounds[first] + 4 * (stop - first)
        reads[number].append((offset, length, buffers[2 * first : 2 * stop]))
    _read(shards, reads)

    # A chunk that ends in another checksum than the listed one may be intact, but is misplaced.
    if not listed == endings.cast("I").tolist() == list(map(crc32c, bodies)):
        raise FormatError("a chunk fails its checksum")
    if not direct:
        spec.codec.decode_together(memory, bodies, out)


def _read(shards: Mapping[int, ShardReader], reads: Mapping[int, list[Read]]) -> None:
    """Ask the disk for all that is not in memory before waiting for any of it."""
    blobs = [(shards[number].blob, some) for number, some in reads.items()]
    try:
        for blob, rest in [(blob, blob.read_ready(some)) for blob, some in blobs]:
            for read in rest:
                blob.read_into(*read)
    except EOFError:
        raise FormatError("its shard is cut short") from None
