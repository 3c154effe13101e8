"""The choice of codec, and rounding."""

import json
import math

import numpy as np
import pytest
import torch
from oracles import assert_same, shard_files

import featurestore as fst


def compressor(path, column):
    """Return the compressor's name, from the Zarr metadata."""
    document = json.loads((path / column / "zarr.json").read_text())
    _, *middle, checksum = document["codecs"][0]["configuration"]["codecs"]
    assert checksum == {"name": "crc32c"}
    return middle[0]["configuration"].get("cname", middle[0]["name"]) if middle else None


def size(path, column):
    return sum(file.stat().st_size for file in shard_files(path, column))


def test_the_codec_follows_the_data_after_rounding(path, rng):
    dense = rng.standard_normal((1024, 384), "f4")
    data = {"dense": dense, "sparse": np.maximum(dense - 1.3, 0), "rounded": dense}
    fst.write(path, data, precision={"rounded": fst.KeepBits(3)})
    assert compressor(path, "dense") is None
    assert size(path, "sparse") < dense.nbytes / 6
    assert size(path, "rounded") < dense.nbytes / 3


def test_a_named_compression_is_obeyed(path, rng):
    choices = {"fast": "fast", "small": "small", "none": "none"}
    fst.write(path, dict.fromkeys(choices, rng.integers(0, 4, (999, 50))), compression=choices)
    assert [compressor(path, name) for name in choices] == ["lz4", "zstd", None]


def test_columns_keep_their_settings_after_all_rows_are_deleted(path, rng):
    noise, zeros = rng.integers(0, 256, (99, 500), "u1"), np.zeros((99, 500), "u1")
    data = {"fast": noise, "small": noise, "none": zeros, "flat": np.ones(99)}
    fst.write(path, data, compression={name: name for name in ("fast", "small", "none")})
    fst.delete(path, np.arange(99))
    fst.update_attrs(path, {"note": "a commit in between"})
    with pytest.raises(fst.SchemaError, match="holds rows of shape"):
        fst.write(path, data | {"flat": np.ones((99, 2))}, mode="a")
    assert_same(fst.write(path, data, mode="a")["small"][:], noise)
    assert [compressor(path, name) for name in ("fast", "small", "none")] == ["lz4", "zstd", None]


def test_chunks_are_powers_of_two_within_the_chunk_size(path):
    import zarr

    data = {"x": np.ones((3, 384), "f4"), "wide": np.ones((3, 30_000), "f4"), "y": np.ones(3, "u1")}
    fst.write(path, data)
    group = zarr.open_group(path, mode="r")
    assert [group[name].chunks[0] for name in data] == [32, 1, 65536]
    assert [group[name].shards[0] for name in data] == [32768, 512, 1 << 26]


def test_float16_and_bfloat16_round_as_numpy_and_torch_do(path, rng):
    x = rng.standard_normal(5000, "f4") * 10.0 ** rng.integers(-42, 4, 5000).astype("f4")
    x[:5] = [np.nan, np.inf, -np.inf, -0.0, 1.00390625]
    store = fst.write(path, {"h": x, "b": x}, precision={"h": "float16", "b": "bfloat16"})
    assert (store["h"].dtype, store["b"].dtype) == ("f2", "f4")
    assert_same(store["h"][:], x.astype("f2"))
    assert_same(store["b"][:], torch.from_numpy(x).bfloat16().float().numpy())


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("bits", [1, 3, 9])
def test_keep_bits_rounds_to_nearest_with_ties_to_even(path, rng, dtype, bits):
    x = np.concatenate([rng.uniform(0.01, 99, 500), -np.arange(1, 500) / 16]).astype(dtype)
    expected = [
        math.ldexp(round(mantissa * 2 ** (bits + 1)), exponent - bits - 1)
        for mantissa, exponent in map(math.frexp, x.tolist())
    ]
    store = fst.write(path, x, precision={"x": fst.KeepBits(bits)})
    assert store["x"].dtype == dtype
    assert store["x"][:].tolist() == expected


def test_rounding_keeps_every_kind_of_nan_and_the_callers_array(path):
    x = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000, 0x3F8FFFFF], "u4").view("f4")
    before = x.tobytes()
    store = fst.write(path, x, precision={"x": fst.KeepBits(0)})
    assert_same(store["x"][:], [np.nan, np.nan, np.nan, np.inf, 1])
    assert x.tobytes() == before


@pytest.mark.parametrize(
    ("precision", "value"),
    [
        ("float16", np.float32(-65520)),
        ("bfloat16", np.finfo("f4").max),
        ("bfloat16", np.float64(1e39)),
        (fst.KeepBits(3), np.finfo("f4").max),
    ],
)
def test_overflow_is_an_error(path, precision, value):
    with pytest.raises(fst.SchemaError, match="overflow"):
        fst.write(path, np.array([value]), precision={"x": precision})


def test_precision_stays_with_the_column(path):
    fst.write(path, np.array([1.01], "f4"), precision={"x": fst.KeepBits(2)})
    assert fst.write(path, np.array([1.3]), mode="a")["x"][:].tolist() == [1, 1.25]
    with pytest.raises(fst.SchemaError, match="precision"):
        fst.writer(path, mode="a", precision={"x": "float16"})


def test_bfloat16_input_does_not_make_a_column_lossy(path):
    fst.write(path, torch.ones(1, dtype=torch.bfloat16))
    assert fst.write(path, np.array([1.001], "f4"), mode="a")["x"][1] == np.float32(1.001)


def test_precision_is_for_floats(path):
    with pytest.raises(fst.SchemaError, match="floats"):
        fst.write(path, np.arange(3), precision={"x": "float16"})
    for bits in (-1, 53, 1.5):
        with pytest.raises(fst.FeatureStoreError):
            fst.KeepBits(bits)
