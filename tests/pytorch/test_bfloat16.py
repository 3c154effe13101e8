"""A loader that is asked for bfloat16 never widens it, and gives what torch's own cast would."""

import numpy as np
import pytest
import torch

import featurestore as fst
from featurestore._format import codecs
from featurestore._write import appender
from featurestore.torch._tensors import Field

NARROW = {"dtypes": {"x": torch.bfloat16}}


@pytest.fixture
def x(rng):
    x = rng.normal(size=(300, 200)).astype("f4") * (rng.random((300, 200)) < 0.7)
    # Ties in both directions, and NaNs that only one half tells from an infinity.
    bits = [0x3F808000, 0x3F818000, 0x7F800001, 0xFFC00000, 0x7F800000, 0x80000000, 0x00008001]
    x[5, : len(bits)] = np.array(bits, "u4").view("f4")
    return x


@pytest.fixture
def converted(monkeypatch):
    """The bytes of a value of `x` as it reaches the conversion to tensors."""
    sizes, convert = set(), Field.convert

    def noting(field, values):
        sizes.update([values.itemsize] * (field.name == "x"))
        return convert(field, values)

    monkeypatch.setattr(Field, "convert", noting)
    return sizes


def assert_cast(found, values):
    expected = torch.from_numpy(values).to(torch.bfloat16)
    assert found.dtype == torch.bfloat16 and torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(each.nan_to_num(1).view(torch.int16) for each in (found, expected)))


def check_loader(store, **options):
    stored, seen = store["x"][:], []
    with fst.torch.loader(store, 90, seed=0, **NARROW, **options) as batches:
        for x, y in batches:
            assert_cast(x, stored[y])
            seen += y.tolist()
    assert sorted(seen) == list(range(len(store)))
    return seen


@pytest.mark.parametrize("codec", codecs.CODECS, ids=str)
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_every_codec(path, x, each_decoder, converted, monkeypatch, codec, precision):
    monkeypatch.setattr(appender, "choose_codec", lambda *arguments: codec)
    with np.errstate(invalid="ignore"):
        store = fst.write(path, {"x": x, "y": np.arange(300)}, precision={"x": precision})
    check_loader(store, shuffle=True)
    check_loader(store)
    assert converted == {2}


@pytest.mark.parametrize(("precision", "size"), [("bfloat16", 2), (None, 4)])
def test_packed_rows_in_the_order_of_any_other_dtype(
    path, x, each_decoder, converted, precision, size
):
    options = {"precision": {"x": precision}, "compression": "packed", "chunk_size": 3200}
    store = fst.write(path, {"x": x[6:], "y": np.arange(294)}, **options)
    order = check_loader(store, shuffle=True, memory="200KB")
    assert converted == {size}
    batches = store.batches(7, shuffle=True, seed=0, memory="200KB")
    assert order == [row for batch in batches for row in batch["y"]]


def test_workers_send_two_bytes_a_value(path, x, converted):
    store = fst.write(path, {"x": x, "y": np.arange(300)})
    check_loader(store, shuffle=True, num_workers=2, multiprocessing_context="fork")
    assert converted == {2}


def test_ragged_rows_their_padding_their_items_and_transforms(path, x, converted):
    rows = np.split(x, [3, 3, 100, 290])
    store = fst.write(path, {"x": rows}, ragged=["x"])
    ((padded, lengths),) = fst.torch.loader(store, 5, pad=-1.5, **NARROW)
    (((*transformed,),),) = fst.torch.loader(store, 5, transform=tuple, **NARROW)
    for row, other, length, expected in zip(padded, transformed, lengths, rows, strict=True):
        assert_cast(row[:length], expected)
        assert_cast(other, expected)
        assert (row[length:] == -1.5).all()
    ((items,),) = fst.torch.loader(store.explode("x"), 300, columns="x", **NARROW)
    assert_cast(items, x)
    assert converted == {2}
