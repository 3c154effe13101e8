"""Whether a column would gain from being packed, which is never the default."""

from contextlib import suppress

import numpy as np

from featurestore._base.arguments import format_size
from featurestore._errors import FeatureStoreError
from featurestore._explore.markup import printable
from featurestore._format import kernel
from featurestore._format.snapshot import Snapshot
from featurestore._format.versions import first_codec
from featurestore._read.chunks import ChunkError, read_chunk

# A smaller column is read in a moment anyway, and a larger chunk would slow the summary.
_LEAST_BYTES, _MOST_CHUNK_BYTES = 64 << 20, 4 << 20
_LEAST_ROW_ITEMS = 32
_SAMPLED_CHUNKS = 4
_LEAST_ZEROS = 1 / 3
_MOST_GROWTH = 1.5


def packing_advice(snapshot: Snapshot, name: str) -> str | None:
    """Return a note if a large, compressed, local column has many zeros, judged by a few chunks.

    Metadata cannot tell, as rounded values compress as well as zeros do.
    """
    column = snapshot.by_name[name]
    spec, chunks = column.values, column.values.length // column.values.chunk_rows
    packed = first_codec("packed", spec.data_type, spec.row_shape, column.precision).records
    if not kernel.in_use or snapshot.storage.is_remote or spec.codec.compressor == "none":
        return None
    if packed is None or packed.width < _LEAST_ROW_ITEMS:
        return None
    if spec.raw_bytes < _LEAST_BYTES or spec.chunk_bytes > _MOST_CHUNK_BYTES:
        return None
    with suppress(ChunkError, FeatureStoreError):
        numbers = np.linspace(0, chunks - 1, _SAMPLED_CHUNKS, dtype=int).tolist()
        sample = np.stack([read_chunk(snapshot.storage, spec, n).ravel() for n in numbers])
        size = sum(map(len, packed.encode_chunks(sample))) * chunks // len(sample)
        zeros = 1 - np.count_nonzero(sample) / sample.size
        if zeros >= _LEAST_ZEROS and size <= _MOST_GROWTH * spec.stored_bytes:
            return (
                f"{printable(name)} is about {zeros:.0%} zeros. Written with "
                f'compression="packed", it would be faster to read, and take about '
                f"{format_size(size)}."
            )
    return None
