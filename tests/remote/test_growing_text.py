"""On an object store, chunks follow the values until the column's first shard is put."""

import numpy as np
import pytest

from featurestore._write import chunking, remote

LAYOUT = {"chunk_size": 256, "memory": 4096}


@pytest.fixture(autouse=True)
def small_chunks(small_shards, monkeypatch):
    monkeypatch.setattr(chunking, "_LEAST_EXCESS", 64)


def batches(texts, size):
    """Four rows of `x` fill a shard, so the claim is put before the long strings come."""
    x = np.arange(64 * len(texts), dtype=np.float32).reshape(-1, 64)
    return ({"x": x[n : n + size], "s": texts[n : n + size]} for n in range(0, len(texts), size))


def test_a_rerun_in_other_batches_finds_the_new_layout(memory, monkeypatch):
    texts = [""] * 8 + [letter * 900 for letter in "abcdefgh"]
    with monkeypatch.context() as patch:
        patch.setattr(remote.RemoteTarget, "_check_shards", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            memory.write(batches(texts, 4), compression="none", **LAYOUT)
    assert "s/.fst-claim" in memory.listing()
    store = memory.write(batches(texts, 3), compression="none", **LAYOUT)
    assert store["s"][:].tolist() == texts
    assert store._view.spec("s").values.chunk_rows == 1
    assert not [key for key in memory.listing() if "claim" in key]


def test_after_its_first_shard_a_column_keeps_its_chunks_and_says_so(memory):
    texts = [""] * 16 + [letter * 900 for letter in "abcd"]
    with pytest.warns(UserWarning, match="outgrown its chunks.*fst.copy"):
        assert memory.write(batches(texts, 4), **LAYOUT)["s"][:].tolist() == texts
