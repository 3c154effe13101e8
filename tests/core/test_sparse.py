"""Sparse batches, against the dense ones."""

import numpy as np
import pytest
from oracles import assert_same, peak_of, shard_files
from scipy import sparse

import featurestore as fst


def rectified(rng, rows, *shape):
    """Rows that run from no zeros to nothing else."""
    shift = np.linspace(-4, 4, rows).reshape(-1, *[1] * len(shape))
    return np.maximum(rng.normal(size=(rows, *shape)) - shift, 0).astype("f4")


@pytest.mark.parametrize("compression", ["packed", "auto"])
@pytest.mark.parametrize("precision", [None, "float16", "bfloat16", "int8"])
def test_sparse_batches_are_the_dense_ones_flattened(path, rng, compression, precision):
    data = {"x": rectified(rng, 200, 5, 9), "y": np.arange(200) % 7}
    store = fst.write(
        path, data, compression=compression, precision={"x": precision}, chunk_size=999
    )
    picked = store.take(rng.integers(200, size=90))
    for view, options in ((store, {}), (picked, {"shuffle": True, "seed": 1, "memory": "20KB"})):
        ours, theirs = view.batches(16, sparse="x", **options), view.batches(16, **options)
        for batch, dense in zip(ours, theirs, strict=True):
            x, expected = batch["x"], sparse.csr_array(dense["x"].reshape(-1, 45).astype("f4"))
            assert isinstance(x, sparse.csr_array) and x.shape == expected.shape
            assert (x.dtype, x.indices.dtype, x.indptr.dtype) == ("f4", "i4", "i4")
            for part in ("data", "indices", "indptr"):
                assert_same(getattr(x, part), getattr(expected, part))
                assert getattr(x, part).flags.writeable
            assert_same(batch["y"], dense["y"])


def test_any_columns_of_numbers_can_be_sparse_however_their_stores_hold_them(tmp_path, rng):
    x = rectified(rng, 30, 20)
    x[3, :2] = np.nan, -0.0
    data = {"x": x, "flags": x > 0, "waves": x * np.complex128(1j), "y": np.arange(30) % 2}
    parts = [fst.write(tmp_path / c, data, compression=c) for c in ("packed", "auto")]
    for view, copies in ((parts[0], 1), (fst.concat(parts), 2)):
        (batch,) = view.batches(99, sparse=list(data))
        for name, values in data.items():
            assert batch[name].dtype == values.dtype
            assert_same(batch[name].toarray(), np.tile(values.reshape(30, -1), (copies, 1)))
        assert np.signbit(batch["x"].data).sum() == copies


def test_packed_rows_are_never_made_dense(path, rng):
    x = sparse.random_array((64, 500_000), density=1e-4, dtype="f4", random_state=rng).tocsr()
    store, found = fst.write(path, {"x": x}, compression="packed", memory="16MB"), []
    list(store.take([0]).batches(1, sparse="x"))
    assert peak_of(lambda: found.extend(store.batches(32, sparse="x"))) < 1 << 20
    assert (sparse.vstack([batch["x"] for batch in found]) != x).nnz == 0


def test_sparse_is_refused_for_other_columns(path):
    store = fst.write(path, {"name": ["a"], "clip": [np.ones((2, 2))]}, ragged="clip")
    for name in ("name", "clip", "absent", True):
        with pytest.raises(fst.FeatureStoreError):
            store.batches(1, sparse=name)


@pytest.mark.damages_store
def test_damage_is_named_in_a_sparse_read(path, rng):
    store = fst.write(path, rectified(rng, 50, 40), compression="packed")
    (shard,) = shard_files(path, "x")
    shard.write_bytes(b"\xff" + shard.read_bytes()[1:])
    with pytest.raises(fst.CorruptStoreError, match=r"column 'x'.*rows 0:50"):
        list(store.batches(8, sparse="x"))


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_matrix, sparse.csc_array])
def test_a_sparse_batch_is_appended_without_being_all_dense(path, rng, kind):
    x = kind(sparse.random_array((400, 20_000), density=1e-3, dtype="f4", random_state=rng))
    with fst.writer(path, compression="packed", memory="8MB") as writer:
        writer.append(x=x.tocsr()[:0], y=np.arange(0))
        assert peak_of(lambda: writer.append(x=x, y=np.arange(400))) < 8 << 20
        with pytest.raises(fst.SchemaError, match="exactly"):
            writer.append(x=sparse.vstack([x, np.full((1, 20_000), 0.1)]), y=np.arange(401))
    (batch,) = fst.open(path).batches(999, sparse="x")
    assert (batch["x"] != x).nnz == 0


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_iterator_may_yield_sparse_batches(path, rng, shuffle):
    x = rectified(rng, 60, 30)
    batches = ({"x": sparse.coo_matrix(x[ids]), "id": ids} for ids in np.split(np.arange(60), 3))
    store = fst.write(path, batches, compression="packed", shuffle=shuffle)
    fst.add_columns(path, ({"again": sparse.csr_array(rows)} for rows in np.split(x, 2)))
    assert_same(store["x"][:][np.argsort(store["id"][:])], x)
    assert_same(fst.open(path)["again"][:], x)


def test_the_items_of_a_packed_ragged_column_can_be_sparse(path, rng):
    x, own = rectified(rng, 60, 30), rectified(rng, 3, 30)
    data = {"x": np.split(x, [25, 25]), "own": own}
    items = fst.write(path, data, ragged="x", compression="packed", chunk_size=999).explode("x")
    (batch,) = items.batches(60, shuffle=True, sparse=["x", "own"])
    assert_same(batch["x"].toarray(), x[batch["position"] + 25 * (batch["row"] > 0)])
    assert_same(batch["own"].toarray(), own[batch["row"]])
