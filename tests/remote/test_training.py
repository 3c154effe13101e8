"""The other parts of the package, on a store in a bucket."""

import numpy as np
import pytest
from oracles import assert_holds, assert_same

import featurestore as fst


def test_files_are_imported_once(s3, bucket, data, tmp_path):
    for number, part in enumerate(np.array_split(data["x"], 3)):
        np.save(tmp_path / f"part_{number}.npy", part)
    for _ in range(2):
        s3.reset()
        assert_holds(bucket.write({"x": str(tmp_path / "part_*.npy")}), {"x": data["x"]})
    assert {seen.method for seen in s3.seen} == {"GET"}


def test_a_scaler_equals_its_fit_in_memory(bucket, data):
    from sklearn.preprocessing import StandardScaler

    scaler = fst.sklearn.fit(StandardScaler(), bucket.write(data), y=None)
    np.testing.assert_allclose(scaler.mean_, data["x"].mean(0), atol=1e-6)


def test_a_loader_with_workers_gives_every_row_in_each_epoch(bucket, rng):
    pytest.importorskip("torch")
    x = rng.random((2000, 256), "float32")
    store = bucket.write({"x": x, "y": np.arange(2000)})
    loader = fst.torch.loader(store, 64, shuffle=True, seed=0, num_workers=2, memory="4MB")
    for _ in range(2):
        rows, order = (np.concatenate(parts) for parts in zip(*loader, strict=True))
        assert sorted(order) == list(range(2000))
        assert_same(rows, x[order])


def test_a_loader_does_not_resume_in_a_copy_with_another_order(bucket, path, rng):
    pytest.importorskip("torch")
    local = fst.write(path, {"x": rng.random((2000, 256), "float32"), "y": np.arange(2000)})
    bucket.upload(path)
    first, second = (
        fst.torch.loader(store, 64, shuffle=True, seed=0, memory="1MB")
        for store in (local, bucket.open())
    )
    next(iter(first))
    with pytest.raises(fst.FeatureStoreError):
        second.load_state_dict(first.state_dict())
