import numpy as np
import pytest
from oracles import shard_files
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors

import featurestore as fst


def test_projections_match_rewritten_stores(tmp_path, rng):
    # Sorted by sparsity, so that a sample from one end would be far off.
    x = np.maximum(rng.normal(size=(12_000, 256)) - np.linspace(-1, 2, 12_000)[:, None], 0)
    x = x.astype("f4")
    store = fst.write(tmp_path / "all.zarr", {"x": x})
    report = store.precision_report("x", sample=500, memory="48MB")
    assert report.columns.name == "sample of 500 of 12,000 rows"
    assert "accuracy" not in report
    for setting in (None, "float16", "bfloat16", "int8", fst.KeepBits(3)):
        row, path = report.loc[str(setting or "lossless")], tmp_path / f"{setting}.zarr"
        rounded = fst.write(path, store, precision={"x": setting})["x"][:]
        size = sum(file.stat().st_size for file in shard_files(path, "x"))
        assert row["size"] == pytest.approx(size, rel=0.1)
        assert row["error"] == pytest.approx(np.linalg.norm(rounded - x) / np.linalg.norm(x), 0.1)


def test_recall_and_errors_agree_with_brute_force(tmp_path, rng):
    x = rng.normal(size=(150, 16))
    store = fst.write(tmp_path / "all.zarr", {"x": x})
    rounded = fst.write(tmp_path / "few.zarr", store, precision={"x": fst.KeepBits(1)})["x"][:]
    true, found = (
        NearestNeighbors(n_neighbors=10, metric="cosine").fit(m).kneighbors()[1]
        for m in (x, rounded)
    )
    recall = np.mean([len(set(a) & set(b)) / 10 for a, b in zip(true, found, strict=True)])
    report = store.precision_report("x")
    assert report.loc["KeepBits(1)", "recall"] == pytest.approx(recall) and recall < 0.97
    assert report.loc["KeepBits(1)", "max_error"] == np.abs(rounded - x).max()
    assert report.loc["lossless", ["error", "recall"]].tolist() == [0, 1]


def test_the_probe_is_held_out_and_sees_what_rounding_destroys(path, rng):
    x, y = load_digits(return_X_y=True)
    order = np.argsort(y)
    x, y = x[order].astype("f4"), y[order]
    columns = {"x": x, "far": x + 4096, "y": y.astype(str), "noise": rng.permutation(y)}
    store = fst.write(path, columns | {"ink": x.mean(1)})
    assert store.precision_report("x", y="y")["accuracy"].min() > 0.88
    far = store.precision_report("far", y="y", sample=600)["accuracy"]
    assert far["lossless"] > 0.85 and far["KeepBits(3)"] < 0.2
    assert store.precision_report("x", y="noise", sample=200)["accuracy"].max() < 0.25
    assert store.precision_report("x", y="ink", sample=600)["r2"]["lossless"] > 0.95


def test_ragged_rows_of_joined_stores_of_which_the_first_is_empty(path, tmp_path, rng):
    store = fst.write(path, {"x": list(rng.normal(size=(600, 8, 64)))}, ragged=["x"])
    empty = fst.write(tmp_path / "none.zarr", store.take([]))
    files = shard_files(path, "x") + shard_files(path, "x_offsets")
    size = fst.concat([empty, store]).precision_report("x", sample=20).loc["lossless", "size"]
    assert size == pytest.approx(sum(file.stat().st_size for file in files), rel=0.1)


def test_overflow_nan_float16_and_ragged_rows(path, rng):
    x = rng.normal(size=(60, 8)).astype("f4")
    big = x * 1e6
    big[3, 0] = np.nan
    clips = [x[i : i + i % 4] for i in range(60)]
    columns = {"big": big, "half": x.astype("f2"), "clip": clips, "y": np.arange(60) % 2}
    store = fst.write(path, columns, ragged=["clip"])
    report = store.precision_report("big", y="y")
    assert report.loc["float16", "on_disk"] == "overflows"
    assert "int8" not in report.index
    assert report.drop("float16").notna().all(axis=None)
    assert "float16" not in store.precision_report("half").index
    assert 0 < store.precision_report("clip", y="y").loc["float16", "error"] < 2**-11
    assert store.take([0]).precision_report("half")["recall"].isna().all()
    assert store.take([0]).precision_report("clip")["recall"].isna().all()
    for call, message in (
        (lambda: store.precision_report("y"), "is for floats"),
        (lambda: store.precision_report("big", y="half"), "one value in each row"),
        (lambda: store.take(slice(0, 60, 2)).precision_report("big", y="y"), "two different"),
        (lambda: store.take([]).precision_report("big"), "needs rows"),
        (lambda: store.precision_report("big", memory=100), "too little"),
    ):
        with pytest.raises(fst.FeatureStoreError, match=message):
            call()
