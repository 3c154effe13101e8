"""Mutated files give rows or an error that names them, and never wrong rows under a checksum.

Set FEATURESTORE_FUZZ to a larger number of files for a longer run.
"""

import os
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
import torch

import featurestore as fst
from featurestore._sources.formats import limits
from featurestore._sources.resolve import resolve
from featurestore._write.options import WriteOptions

TRIALS = int(os.environ.get("FEATURESTORE_FUZZ", "150"))
X = np.arange(24, dtype=np.float32).reshape(6, 4)
Y = np.arange(6)
EXTREMES = [b"\0", b"\xff", b"\x7f", b"\xff" * 4, b"\0" * 4, b"9" * 19, b"-", b'"', b"\n", b","]


def save_pickle(name, protocol):
    record = {"x": X, "t": torch.tensor(X), "y": [0.5] * 6, "s": np.array(list("abcdef"), object)}
    Path(name).write_bytes(pickle.dumps(6, protocol) + pickle.dumps(record, protocol))


def save_pt(name, **options):
    torch.save({"x": torch.tensor(X).T.contiguous().T, "y": Y.tolist()}, name, **options)


def save_unchecked_pt(name):
    """With no checksums, so that damage reaches the unpickler."""
    torch.serialization.set_crc32_options(False)
    try:
        save_pt(name)
    finally:
        torch.serialization.set_crc32_options(True)


CHECKSUMMED = {
    "a.npz": lambda name: np.savez(name, x=X, y=Y),
    "packed.npz": lambda name: np.savez_compressed(name, x=X, y=Y),
    "sparse.npz": lambda name: scipy.sparse.save_npz(name, scipy.sparse.csr_array(X), False),
    "a.pt": save_pt,
}
UNCHECKED = {
    "a.npy": lambda name: np.save(name, np.asfortranarray(X)),
    "unchecked.pt": save_unchecked_pt,
    "legacy.pt": lambda name: save_pt(name, _use_new_zipfile_serialization=False),
    "0.pkl": lambda name: save_pickle(name, 0),
    "5.pkl": lambda name: save_pickle(name, 5),
    "a.safetensors": lambda name: safetensors.numpy.save_file({"x": X, "y": Y}, name),
}


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        new = chance.choice([chance.randbytes(1), chance.choice(EXTREMES), data[other:][:16], b""])
        data[at : at + chance.choice([len(new), len(new), len(new), 0, 1])] = new
    return data


def read(name):
    # NumPy warns of dtypes that a mutation spells in an old way.
    with warnings.catch_warnings(action="ignore"):
        batches = list(resolve(name).batches(0, WriteOptions.check(progress=False)))
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


@pytest.mark.parametrize("name", CHECKSUMMED | UNCHECKED)
def test_damage_gives_rows_or_an_error_that_names_the_file(name, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 1 << 20)
    (CHECKSUMMED | UNCHECKED)[name](name)
    original, data, chance = read(name), Path(name).read_bytes(), random.Random(name)
    np.testing.assert_array_equal(original["x"], X, strict=True)
    harmless = 0
    for _ in range(TRIALS):
        while (changed := mutated(data, chance)) == data:
            pass
        Path(name).write_bytes(changed)
        try:
            columns = read(name)
        except fst.SourceError as error:
            assert name in str(error)
            continue
        harmless += 1
        assert len({len(rows) for rows in columns.values()}) == 1
        assert sum(map(len, columns.values())) < 1 << 20
        if name in CHECKSUMMED:
            np.testing.assert_equal(columns, original)
    # Some mutations fall on dates, padding or unchecked values, and those files must be read.
    assert 0.04 <= harmless / TRIALS <= 0.5
