"""The C kernel, its NumPy twin and plain zarr agree bit for bit."""

import errno
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import shard_files
from safety.faults import repeatable_ids
from safety.fuzz_kernel import random_rows

import featurestore as fst
from featurestore._format import codecs, kernel
from featurestore._format.schema import NUMBER_TYPES
from featurestore._read.chunks import Trailers, cache
from featurestore._read.recycling import Recycler
from featurestore._write import appender

pytestmark = pytest.mark.skipif(not kernel.is_built, reason="the C kernel is not built")

WAYS = ("", "portable", "numpy")


@contextmanager
def using(way):
    kernel.choose(way)
    cache.reset()
    try:
        yield
    finally:
        kernel.choose(os.environ.get("FEATURESTORE_KERNEL", ""))


def assert_all_agree(folder, x, picks, **options):
    """Write and read in every way. Return the rows as they are stored."""
    shards = set()
    for way in WAYS:
        shutil.rmtree(folder / "store", ignore_errors=True)
        with using(way), repeatable_ids(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda descriptor: None)
            column = fst.write(folder / "store", x, **options)["x"]
            if not shards:
                expected = zarr.open_array(folder / "store" / "x", mode="r")[:]
            shards.add(b"".join(file.read_bytes() for file in shard_files(folder / "store", "x")))
            assert column[:].tobytes() == expected.tobytes()
            assert column[picks].tobytes() == expected[picks].tobytes()
            assert column[len(x) - 1].tobytes() == expected[-1].tobytes()
    assert len(shards) == 1
    return expected


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kernel")


SHAPES = {
    "seed": st.integers(0, 99),
    "width": st.sampled_from([1, 3, 7, 8, 9, 31, 33, 64, 67, 255, 257, 1001]),
    "chunk_rows": st.sampled_from([1, 4, 16]),
}


@pytest.mark.parametrize("dtype", NUMBER_TYPES)
@settings(max_examples=5)
@given(compression=st.sampled_from(["packed", "none"]), **SHAPES)
def test_every_dtype_and_width_keeps_its_bits(folder, dtype, compression, seed, width, chunk_rows):
    rng = np.random.default_rng(seed)
    x = random_rows(rng, dtype, 21, width)
    options = {"compression": compression, "chunk_size": chunk_rows * x[0].nbytes}
    assert (
        assert_all_agree(folder, x, rng.integers(21, size=30), **options).tobytes() == x.tobytes()
    )


@pytest.mark.parametrize("precision", ["int8", "bfloat16", "float16"])
@settings(max_examples=10)
@given(compression=st.sampled_from(["packed", "none", "fast", "small"]), **SHAPES)
def test_rounded_rows_are_the_same(folder, precision, compression, seed, width, chunk_rows):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(21, width)) * 10.0 ** rng.integers(-44, 4, (21, 1))
    x = (x * (rng.random(x.shape) < rng.random((21, 1)))).astype("f4")  # With -0.0.
    options = {"compression": compression, "chunk_size": chunk_rows * x[0].nbytes}
    assert_all_agree(folder, x, rng.integers(21, size=30), precision={"x": precision}, **options)


@pytest.mark.parametrize("codec", codecs.CODECS[1:], ids=str)
@pytest.mark.parametrize("dtype", ["uint16", "float32", "float64"])
def test_every_compressor_and_shuffle_is_undone(folder, rng, monkeypatch, codec, dtype):
    monkeypatch.setattr(appender, "choose_codec", lambda *arguments: codec)
    for width, chunk_rows in [(67, 8), (257, 1), (1024, 2)]:
        x = random_rows(rng, dtype, 21, width)
        x.view("u1")[...] &= 0x93  # Blosc leaves what it cannot compress unshuffled.
        found = assert_all_agree(
            folder, x, rng.permutation(21), chunk_size=chunk_rows * x[0].nbytes
        )
        assert found.tobytes() == x.tobytes()


@pytest.mark.parametrize("compression", ["none", "packed", "fast"])
def test_large_batches_are_those_of_the_twin_and_stay_intact(folder, rng, compression):
    """Windows of 17 MB, whose rows the kernel streams straight into batches of reused memory."""
    x = np.tile(random_rows(rng, "f4", 500, 1024), (26, 1))
    x[:, 0] = np.arange(len(x))
    data = {"x": x, "y": np.arange(len(x)), "s": [str(n) for n in range(len(x))]}
    store = fst.write(folder / "large", data, compression=compression, mode="w")
    orders = set()
    for way in ("", "numpy"):
        kept, order = [], []
        with using(way):
            for number, batch in enumerate(store.batches(300, shuffle=True, seed=0, memory="54MB")):
                assert list(batch) == list(data) and batch["x"].tobytes() == x[batch["y"]].tobytes()
                assert batch["s"].tolist() == list(map(str, batch["y"]))
                kept += [(batch["x"][1:], batch["y"][1:])] * (number % 5 == 0)
                order.append(tuple(batch["y"]))
        assert all(rows.tobytes() == x[numbers].tobytes() for rows, numbers in kept)
        orders.add(tuple(order))
    assert len(orders) == 1 and list(map(len, order)) == [300] * 43 + [100]


def test_a_batch_that_is_kept_holds_on_to_no_others():
    recycler, kept, addresses = Recycler(), [], set()
    for _ in range(20):
        batches = recycler.batches([64] * 10 + [3], 64, (1024,), np.dtype("f4"))
        addresses |= {batch.ctypes.data for batch in batches[:10]}
        assert not any(np.shares_memory(old, new) for old in kept for new in batches)
        kept.append(batches[4])
        del batches
    assert len(addresses) == 10 + 19


@pytest.mark.parametrize("way", WAYS[:2])
def test_checksums_of_every_length_and_alignment(rng, way):
    data = rng.bytes(5000)
    parts = [data[size % 7 : size] for size in (*range(70), *range(1530, 1550), 3080, 5000)]
    with using(way):
        found = np.frombuffer(kernel.native.checksums(parts), "<u4")
    assert found.tolist() == list(map(google_crc32c.value, parts))


def test_a_failed_read_is_an_os_error_and_not_damage(path, each_decoder, monkeypatch):
    store, locate = fst.write(path, np.ones((9, 4)), compression="none"), Trailers.locate

    def then_spoil_the_descriptor(self, location, spec, number, blob, slots):
        entries = locate(self, location, spec, number, blob, slots)
        with open(os.devnull, "wb") as unreadable:
            os.dup2(unreadable.fileno(), blob.descriptor)
        return entries

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fadvise", lambda *arguments: None, raising=False)
        # Only files that Python opens can be spoiled, as it does once the kernel has failed.
        patch.setattr("featurestore._read.chunks.decode_shards", lambda *arguments: False)
        patch.setattr(Trailers, "locate", then_spoil_the_descriptor)
        with pytest.raises(fst.FeatureStoreError, match="could not read 'x'") as caught:
            store["x"][:]
    assert caught.value.errno == errno.EBADF


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's wheels are known")
def test_the_kernel_finds_its_decompressors():
    assert len(kernel.decompressors()) == 4


def test_numpy_decodes_compressed_columns_where_the_kernel_cannot(path, rng, monkeypatch):
    x = rng.integers(0, 9, (500, 64))
    store = fst.write(path, {"x": x, "raw": x}, compression={"x": "small", "raw": "none"})
    monkeypatch.setattr(kernel, "decompressors", tuple)
    with using(""):
        assert "NumPy for compressed columns" in kernel.describe()
        batch = next(store.batches(500, shuffle=True))
    assert (batch["x"] == batch["raw"]).all() and batch["x"].sum() == x.sum()


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match=r"FEATURESTORE_KERNEL is 'numpy' or 'portable'.*'gpu'"):
        kernel.choose("gpu")


def test_fuzzing_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    """`FUZZ_ROUNDS` and `FUZZ_SEED` make a longer or another run."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs gcc's sanitizers")
    sources, built = Path(kernel.__file__).parent.glob("c/*.c"), tmp_path / "_kernel.so"
    flags = "-std=c11 -Og -g -Wall -Werror -shared -fPIC -fsanitize=address,undefined"
    flags += f" -fno-sanitize-recover=all -I{sysconfig.get_path('include')}"
    subprocess.run(["gcc", *flags.split(), *sources, "-o", built], check=True)
    script = Path(__file__).parents[1] / "safety" / "fuzz_kernel.py"
    rounds, seed = os.environ.get("FUZZ_ROUNDS", "1000"), os.environ.get("FUZZ_SEED", "0")
    # Python frees little at exit, and its own allocator would hide the ends of small buffers.
    env = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    done = subprocess.run(
        [sys.executable, script, built, rounds, seed],
        env=os.environ | env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    decoded, damaged, misused = map(int, done.stdout.split())
    assert min(decoded, damaged, misused) > int(rounds) // 10
