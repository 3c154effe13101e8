"""Feed a build of the kernel damaged chunks with right checksums, and wrong arguments.

Run as `fuzz_kernel.py LIBRARY ROUNDS SEED`; `tests/core/test_kernel.py` does so under sanitizers.
Every buffer is an allocation of its exact size, so that they see any step outside it. The kernel
must refuse just what its NumPy twin refuses, and otherwise give the same bytes.
"""

import collections
import importlib.util
import sys
import tempfile

import numpy as np

from featurestore._base.checksums import crc32c
from featurestore._base.rows import bounds_of
from featurestore._format import kernel
from featurestore._format.codecs import CODECS, FormatError, checksum
from featurestore._format.decoder import bfloat16_bits
from featurestore._format.kernel import Encoding, Layout, Shards
from featurestore._format.records import RecordFormat
from featurestore._format.schema import ArraySpec
from featurestore._format.shard import build_trailer

KINDS = [
    *((dtype, "same", True) for dtype in ("uint8", "float16", "float32", "int64", "complex128")),
    ("float32", "bfloat16", True),
    ("float32", "int8", True),
    ("float32", "int8", False),
]
WIDTHS = [1, 2, 7, 8, 9, 17, 63, 64, 65, 130, 300, 1031]
EXTREMES = [-1, 0, 1, 7, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]


def random_rows(rng, dtype, count, width):
    """Rows of every density and of random bits, so with NaNs of many payloads; and with -0.0."""
    dtype = np.dtype(dtype)
    raw = rng.integers(0, 2 if dtype.kind == "b" else 256, (count, width, dtype.itemsize), "u1")
    if dtype.kind != "b":
        raw[rng.random((count, width)) < 0.1] = [0] * (dtype.itemsize - 1) + [128]
    density = rng.choice([0, 1 / width, 0.02, 0.06, 0.13, 0.5, 0.9, 1], (count, 1))
    raw[rng.random((count, width)) >= density] = 0
    return raw.view(dtype).reshape(count, width)


def mutated(rng, body):
    body, way = body.copy(), rng.integers(6)
    at = rng.integers(min(len(body), rng.choice([8, 40, len(body)])))
    if way == 1:
        body[at] ^= 1 << rng.integers(8)
    elif way == 2:
        body[at : at + 4] = rng.choice([0, 255, rng.integers(256)])
    elif way == 3:
        body = body[:at].copy()
    elif way == 4:
        body = np.insert(body, at, rng.integers(0, 256, rng.integers(1, 9), "u1"))
    return body


def decode_file(native, layout, body, rows, out):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(body.tobytes() + checksum(body.tobytes()))
        table = np.array([[file.fileno(), 0, len(body) + 4, crc32c(body.tobytes())]])
        copy = np.empty_like(body)
        assert native.read_chunks(table, copy, 0) is None and copy.tobytes() == body.tobytes()
        output = native.output([out], out[0].nbytes)
        return native.decode(layout, table, None, rows, None, None, 0, output)


def fuzz_records(native, rng):
    dtype, values, packed = KINDS[rng.integers(len(KINDS))]
    width = 65_537 if rng.random() < 0.01 else int(rng.choice(WIDTHS))
    form, count = RecordFormat(dtype, width, values, packed), int(rng.choice([1, 2, 4]))
    rows, layout = random_rows(rng, dtype, count, width), form.layout(count)
    room, end = np.empty(count * (4 * packed + form.dense_bytes) + 32, "u1"), np.zeros(1, "i8")
    native.pack(layout, rows, room, end)  # Even what int8 would have been refused.
    body = room[: end[0]]
    if values != "int8" or np.isfinite(rows).all():
        assert body.tobytes() == form.encode(rows).tobytes()
    body = mutated(rng, body)
    if packed and len(body) >= 4 * count and rng.random() < 0.7:
        # Mend the table's last entry, so that the damage is met further in.
        body[4 * count - 4 : 4 * count].view("<u4")[0] = len(body) - 4 * count

    expected, found = np.empty_like(rows), np.empty_like(rows)
    try:
        records = form.split(body, count)
    except FormatError:
        records = None
    try:
        is_sound = records is not None and form.expand(records, expected) is None
    except FormatError:
        is_sound = False
    every, output = np.arange(count), native.output([found], found[0].nbytes)
    damage = native.decode(layout, np.array([0, len(body)]), body, every, every, None, 0, output)
    assert (damage is None) == is_sound, damage
    assert not is_sound or found.tobytes() == expected.tobytes()
    assert decode_file(native, layout, body, every, found) == damage
    # One row alone, whose neighbours' entries in the table go unchecked.
    native.decode(layout, np.array([0, len(body)]), body, every[-1:], None, None, 0, output)
    if records is not None:
        most = len(records.values) // form.value_bytes
        data, columns, ends = np.empty(most, dtype), np.empty(most, "i4"), np.empty(count, "i8")
        stops, stored = records.bounds[1:].copy(), records.values.copy()
        assert (native.nonzeros(layout, stored, stops, data, columns, ends) is None) == is_sound
    if is_sound:
        found.view("u1")[...] = 0
        found[np.repeat(every, np.diff(ends, prepend=0)), columns[: ends[-1]]] = data[: ends[-1]]
        assert found.tobytes() == expected.tobytes()
    return "decoded" if is_sound else "damaged"


def compressor_of(codec):
    return kernel.COMPRESSORS.index("blosc" if codec.uses_blosc else codec.compressor)


def compressible(rng, *shape):
    return rng.integers(0, 256, shape, "u1") & rng.choice(np.uint8([0, 3, 255]), shape[-1])


def fuzz_compressors(native, rng):
    """Decode a damaged chunk of one block or of several. Blosc itself may crash on such."""
    codec, item = CODECS[rng.integers(len(CODECS))], int(rng.choice([1, 2, 4, 8, 16]))
    width = (1 << 20) // item + 9 if rng.random() < 0.01 else int(rng.choice(WIDTHS))
    x = compressible(rng, 1, width * int(rng.choice([1, 8])), item)
    sound = np.frombuffer(codec.encode(x.view(f"V{item}"))[0], "u1")
    body, expected = mutated(rng, sound), x
    values = kernel.VALUES.index("narrowed" if item == 4 and rng.random() < 0.5 else "same")
    if values:
        expected, item = bfloat16_bits(x.view("f4")).view("u1"), 2
    layout = Layout(Encoding.PLAIN, values, item, x.shape[1], 1, compressor_of(codec))
    out = np.empty_like(expected)
    damage = decode_file(native, layout, body, np.arange(1), out)
    assert not np.array_equal(body, sound) or (damage is None and (out == expected).all())
    return "damaged" if damage else "decoded"


def fuzz_shards(native, rng):
    """Find rows in a damaged shard. They come out right, or not at all."""
    x = rng.integers(0, 256, (300, int(rng.choice([1, 64]))), "u1")
    spec = ArraySpec("x", bytes(16), "uint8", (1,), 1, 512, CODECS[0], len(x), ((0, 7),))
    chunks = [row.tobytes() + checksum(row.tobytes()) for row in x]
    sizes, checksums = list(map(len, chunks)), b"".join(chunk[-4:] for chunk in chunks)
    sound = b"".join(chunks) + build_trailer(spec, 0, sizes, checksums, ((5, 9), (7, len(x))))
    data = bytearray(sound)
    for at in rng.integers(len(data), size=rng.choice([0, 1, 30])):
        data[at : at + 4] = [rng.choice([0, 255, rng.integers(256)])] * rng.choice([4] * 30 + [0])
    rows = np.sort(rng.integers(len(x), size=rng.choice([1, 9, 400])))
    out, layout = np.empty_like(x[rows]), Layout(Encoding.PLAIN, 0, 1, x.shape[1], 1)
    with tempfile.NamedTemporaryFile(suffix="0", buffering=0) as file:
        file.write(data)
        shards = Shards(file.name[:-1].encode(), b"", spec.id, spec.author_bytes, len(x), 512, 1)
        output, direct = native.output([out], x.shape[1]), int(rng.random() < 0.1)
        damage = native.decode(layout, shards, None, rows, None, None, 0, output, direct)
    assert data != sound if damage else (out == x[rows]).all()
    return "damaged" if damage else "decoded"


def fuzz_arguments(native, rng):
    """Place runs of rows into several arrays, mostly with one number wrong."""
    codec, item = CODECS[rng.integers(len(CODECS))], int(rng.choice([1, 2, 4, 8]))
    width, size = int(rng.choice(WIDTHS)), 8
    x = compressible(rng, 2, size * width, item)
    bodies = [bytes(body) for body, _ in codec.encode_chunks(x.view(f"u{item}"), 2)]
    memory = np.frombuffer(b"".join(bodies), "u1").copy()
    rows = np.array([1, 5, 8, 14])
    counts = np.array([rng.integers(1, size - row % size + 1) for row in rows])
    places, bounds = bounds_of(counts)[:-1].copy(), bounds_of(list(map(len, bodies)))
    layout = np.array([Encoding.PLAIN, 0, item, width, size, compressor_of(codec)])
    cuts = np.sort(rng.integers(0, counts.sum() + 1, 3))
    arrays = [np.empty((n, width * item), "u1") for n in np.diff([0, *cuts, counts.sum()])]
    wanted = np.concatenate([np.arange(row, row + n) for row, n in zip(rows, counts, strict=True)])
    if spoiled := rng.random() < 0.7:
        numbers = [rows, counts, places, bounds, layout][rng.integers(5)]
        at = rng.integers(len(numbers))
        numbers[at] = rng.choice([*EXTREMES, numbers[at] + 1, numbers[at] - 1])
    try:
        output = native.output(arrays, width * item)
        arguments = Layout(*layout.tolist()), bounds, memory, rows, places, counts, 0, output
        damage = native.decode(*arguments)
    except (ValueError, OverflowError):
        assert spoiled
        return "misused"
    if not spoiled:
        assert damage is None
        assert np.concatenate(arrays).tobytes() == x.reshape(2 * size, -1)[wanted].tobytes()
    return "damaged" if damage else "decoded"


def main(library, rounds, seed):
    native = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("_kernel", library)
    )
    native.link(*kernel.decompressors())
    kernel.choose("numpy")
    rng, outcomes = np.random.default_rng(int(seed)), collections.Counter()
    for number in range(int(rounds)):
        native.allow_vectors(number % 3 > 0)
        for fuzz in (fuzz_records, fuzz_compressors, fuzz_arguments):
            outcomes[fuzz(native, rng)] += 1
        if number % 4 == 0:
            outcomes[fuzz_shards(native, rng)] += 1
    print(outcomes["decoded"], outcomes["damaged"], outcomes["misused"])


if __name__ == "__main__":
    main(*sys.argv[1:])
