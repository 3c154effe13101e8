"""Chunks to bytes and back, and the choice of compressor."""

import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import zstandard
from numcodecs import VLenBytes, VLenUTF8, blosc

from featurestore._base.caching import cached_property
from featurestore._base.checksums import crc32c
from featurestore._base.rows import Array
from featurestore._format import kernel
from featurestore._format.limits import MAX_CHUNK_BYTES
from featurestore._format.precision import quantize
from featurestore._storage.base import Buffer

if TYPE_CHECKING:
    from featurestore._format.records import RecordFormat

COMPRESSIONS = ("auto", "fast", "small", "none", "packed")

_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_LEVELS = {"zstd": 1, "lz4": 5}
# The crc32c of any bytes followed by their own crc32c.
_CRC_RESIDUE = 0x48674BC7
_BLOSC_SIZES = struct.Struct("<4xI4xI")
# Versions, flags and item size; the raw, block and stored sizes; and where the first block starts.
_BLOSC_BLOCK = struct.Struct("<4s4I")
_BLOSC_UNCOMPRESSED = 0x2
# Less data than this says more about the compressors' headers than about the data.
_SMALLEST_SAMPLE = 2048

# Else calls on the main thread share one locked pool of blosc's own. zarr turns it off too.
blosc.use_threads = False


class FormatError(Exception):
    """Bytes do not follow the format. Callers add the path, column and rows."""


def checksum(data: Buffer) -> bytes:
    """Return the four bytes that follow `data` on disk."""
    return crc32c(data).to_bytes(4, "little")


def is_intact(data: Buffer) -> bool:
    """Whether the bytes end in their own checksum."""
    return crc32c(data) == _CRC_RESIDUE


class _Zstd(threading.local):
    """Each thread keeps its zstd contexts. numcodecs makes one for every call, which is slower."""

    @cached_property
    def compressor(self) -> zstandard.ZstdCompressor:
        return zstandard.ZstdCompressor(level=_LEVELS["zstd"])

    @cached_property
    def decompressor(self) -> zstandard.ZstdDecompressor:
        return zstandard.ZstdDecompressor()


_zstd = _Zstd()


@dataclass(frozen=True)
class Codec:
    """How a chunk is serialised, shuffled and compressed (`"none"`, `"zstd"` or `"lz4"`)."""

    compressor: str
    shuffle: str = "noshuffle"
    # Set where rows are serialised as records, and not as they lie in memory.
    records: "RecordFormat | None" = None
    # Whether the strings of an object array are `bytes`, and not `str`.
    holds_bytes: bool = False

    def __str__(self) -> str:
        steps = [step for step in (self.shuffle, self.compressor) if not step.startswith("no")]
        if self.records is not None:
            steps.insert(0, "packed" if self.records.packed else "int8")
        return "+".join(steps) or "none"

    def compressed_as(self, other: "Codec") -> "Codec":
        """Return this serialiser, followed by the other codec's shuffle and compressor."""
        # Packed rows are reached one by one, so no compressor follows them.
        if self.records is not None and self.records.packed:
            return self
        return replace(self, compressor=other.compressor, shuffle=other.shuffle)

    @cached_property
    def is_raw(self) -> bool:
        return self.compressor == "none" and self.records is None

    @property
    def _strings(self) -> Any:
        return VLenBytes() if self.holds_bytes else VLenUTF8()

    @cached_property
    def _is_plain_zstd(self) -> bool:
        return self.compressor == "zstd" and self.shuffle == "noshuffle"

    @cached_property
    def uses_blosc(self) -> bool:
        return self.compressor != "none" and not self._is_plain_zstd

    def to_json(self, itemsize: int) -> list[dict[str, Any]]:
        """Return the Zarr codecs that stand between the serialiser and the checksum."""
        if self.compressor == "none":
            return []
        level = _LEVELS[self.compressor]
        if self._is_plain_zstd:
            return [{"name": "zstd", "configuration": {"level": level, "checksum": False}}]
        configuration = {
            "typesize": itemsize,
            "cname": self.compressor,
            "clevel": level,
            "shuffle": self.shuffle,
            "blocksize": 0,
        }
        return [{"name": "blosc", "configuration": configuration}]

    def encode(self, chunk: Array) -> list[Buffer]:
        """Return the stored form of a C-ordered chunk, in two parts. Raw data is not copied."""
        return self.encode_chunks(chunk, 1)[0]

    def encode_chunks(self, rows: Array, count: int) -> list[list[Buffer]]:
        """Return what `encode` would for each of the `count` chunks that these rows make."""
        chunks = rows.reshape(count, -1)
        if rows.dtype == object:
            plain, itemsize = [np.frombuffer(self._strings.encode(c), np.uint8) for c in chunks], 1
        elif self.records is not None:
            plain, itemsize = self.records.encode_chunks(chunks), 1
        else:
            plain, itemsize = list(chunks.view(np.uint8)), rows.itemsize
        bodies = [self._compress(data, itemsize) for data in plain]
        if not kernel.in_use:
            return [[body, checksum(body)] for body in bodies]
        checksums = kernel.native.checksums(bodies)
        return [[body, checksums[4 * i : 4 * i + 4]] for i, body in enumerate(bodies)]

    def _compress(self, data: Array, itemsize: int) -> Buffer:
        if self.compressor == "none":
            return data
        if self._is_plain_zstd:
            return _zstd.compressor.compress(data.data)
        # One block a chunk: blosc's own choice would cut zstd's input into blocks of 32 KB.
        block = min(len(data), 1 << 20) if self.compressor == "zstd" else 0
        level, shuffle = _LEVELS[self.compressor], _SHUFFLES.index(self.shuffle)
        return blosc.compress(data, self.compressor.encode(), level, shuffle, block, itemsize)

    def decode(self, body: memoryview, out: Array) -> None:
        """Decode a chunk, less its checksum, into `out`: flat bytes, or flat objects for text."""
        if (records := self.records) is not None:
            count = len(out) // (records.width * records.dtype.itemsize)
            if self.compressor != "none":
                plain = np.empty(count * records.dense_bytes, np.uint8)
                replace(self, records=None).decode(body, plain)
                body = plain.data
            records.expand(records.split(body, count), out)
            return
        with _decoding():
            size = self._decoded_size(body)
            if out.dtype != object:
                if size != len(out):
                    raise FormatError(f"a chunk holds {size:,} bytes in place of {len(out):,}")
                self._decompress(body, out)
                return
            if size > MAX_CHUNK_BYTES:
                raise FormatError(f"a chunk claims to hold {size:,} bytes")
            text = np.empty(size, np.uint8)
            self._decompress(body, text)
            if int.from_bytes(text[:4].tobytes(), "little") != len(out):
                raise FormatError("a chunk holds the wrong number of strings")
            out[:] = self._strings.decode(text)

    def decode_together(self, memory: memoryview, bodies: list[memoryview], out: Array) -> None:
        """Decode chunks into the rows of `out`, in one call where their form allows.

        The `bodies` lie end to end in `memory`, after `headroom` bytes that are free for use.
        """
        if len(bodies) > 1 and out.dtype != object and self.records is None and not self.is_raw:
            together = _unzip_frames if self._is_plain_zstd else _unzip_blocks
            with _decoding():
                if together(memory, bodies, out):
                    return
        for body, row in zip(bodies, out, strict=True):
            self.decode(body, row)

    def _decompress(self, body: memoryview, out: Array) -> None:
        if self.is_raw:
            out.data[:] = body
        elif self._is_plain_zstd:
            if _zstd.decompressor.stream_reader(body).readinto(out) != len(out):
                raise FormatError("a chunk holds less than it claims")
        else:
            blosc.decompress(body, out)

    def largest_decoded(self, bodies: list[memoryview]) -> int:
        """Return the most bytes that any of these chunks says it holds."""
        with _decoding():
            return max(map(self._decoded_size, bodies))

    def _decoded_size(self, body: memoryview) -> int:
        # blosc accepts a result that is shorter than its destination, so the headers are read.
        if self.is_raw:
            return len(body)
        if self._is_plain_zstd:
            if (size := zstandard.frame_content_size(body)) < 0:
                raise FormatError("a chunk does not state its size")
            return size
        size, stored = _BLOSC_SIZES.unpack_from(body)
        if stored != len(body):
            raise FormatError("a chunk's header gives the wrong length")
        return int(size)


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError, struct.error, zstandard.ZstdError) as error:
        raise FormatError(f"a chunk cannot be decoded ({error})") from error


def headroom(chunks: int) -> int:
    """Return the size of a blosc header with the offsets of this many blocks."""
    return 16 + 4 * chunks


def _unzip_frames(memory: memoryview, bodies: list[memoryview], out: Array) -> bool:
    """zstd frames that follow each other are one stream."""
    if set(map(zstandard.frame_content_size, bodies)) != {out.shape[1]}:
        return False
    frames = memory[headroom(len(bodies)) :]
    stream = _zstd.decompressor.stream_reader(frames, len(frames), read_across_frames=True)
    return stream.readinto(out.reshape(-1)) == out.size and not stream.read(1)


def _unzip_blocks(memory: memoryview, bodies: list[memoryview], out: Array) -> bool:
    """Decompress chunks of one blosc block each in one call, under a header that lists them all."""
    (count, size), first = out.shape, headroom(1)
    options, lengths = bytes(bodies[0][:4]), list(map(len, bodies))
    headers = [(options, size, size, length, first) for length in lengths]
    if list(map(_BLOSC_BLOCK.unpack_from, bodies)) != headers or options[2] & _BLOSC_UNCOMPRESSED:
        return False
    starts = accumulate(lengths[:-1], initial=headroom(count) + first)
    struct.pack_into(f"<4s{3 + count}I", memory, 0, options, out.size, size, len(memory), *starts)
    blosc.decompress(memory, out)
    return True


RAW = Codec("none")
CODECS = (RAW, *(Codec(name, shuffle) for name in _LEVELS for shuffle in _SHUFFLES))


def default_codec(compression: str) -> Codec:
    """Return the codec to use when there is no data to judge by."""
    return {"none": RAW, "fast": Codec("lz4")}.get(compression, Codec("zstd"))


def choose_codec(compression: str, samples: Sequence[Array], first: Codec) -> Codec:
    """Return an array's `first` codec with the compressor that suits these flat sample chunks."""
    if (records := first.records) is not None:
        if records.packed:
            return first
        # A sample of a large chunk is cut without regard to rows, and then stands for one.
        rows = [s.reshape(-1, s.size if s.size % records.width else records.width) for s in samples]
        samples = [quantize(some)[1] for some in rows]
    # An array that cannot be packed is stored as it would be by default.
    chosen = _choose_compressor("auto" if compression == "packed" else compression, samples)
    return first.compressed_as(chosen)


def _choose_compressor(compression: str, samples: Sequence[Array]) -> Codec:
    """Return the compressor and shuffle for these samples.

    `"auto"` takes the quickest codec to decode that is about as small as any: raw where
    compression saves under 15%, then LZ4, which decodes about twice as fast as zstd.
    """
    if compression == "none" or not samples or samples[0].dtype == object:
        return default_codec(compression)
    raw = sum(sample.nbytes for sample in samples)
    if raw < _SMALLEST_SAMPLE:
        return default_codec(compression)

    def best(compressor: str) -> tuple[float, Codec]:
        # A shuffle costs time on every read, so it has to save something worth having.
        sizes = {
            codec: sum(len(codec.encode(sample)[0]) for sample in samples)
            * (1 + 0.03 * _SHUFFLES.index(codec.shuffle))
            for codec in CODECS
            if codec.compressor == compressor
        }
        codec = min(sizes, key=sizes.__getitem__)
        return sizes[codec], codec

    if compression != "auto":
        return best("lz4" if compression == "fast" else "zstd")[1]
    (fast_size, fast), (small_size, small) = best("lz4"), best("zstd")
    if min(fast_size, small_size) > 0.85 * raw:
        return RAW
    return fast if fast_size <= min(1.15 * small_size, 0.85 * raw) else small
