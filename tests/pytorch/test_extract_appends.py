"""Appending to an extraction: one model for each column, and `on=`."""

import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch
from oracles import tree
from torch import nn
from torch.utils.data import IterableDataset

import featurestore as fst
from featurestore._format.metadata import encode_root
from featurestore._read.opening import open_snapshot
from featurestore._write import transaction

X = torch.randn(40, 3, 8, generator=torch.Generator().manual_seed(0))
SAMPLES = [{"x": x, "y": row % 3, "id": f"img{row}"} for row, x in enumerate(X)]
NEW = {"mode": "a", "on": "id", "batch_size": 4}
BODY = {"layers": "body", "pool": "mean"}


class Net(nn.Module):
    def __init__(self, seed=0, head_seed=0, activation=nn.ReLU, stop=lambda seen: None):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(8, 8), activation())
        torch.manual_seed(head_seed + 100)
        self.head = nn.Linear(8, 8)
        self.seen, self.stop = 0, stop

    def forward(self, x):
        self.stop(self.seen)
        self.seen += len(x)
        return self.head(self.body(x))


class Other(Net):
    pass


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def assert_holds(store, rows):
    rows = list(rows)
    assert store["id"][:].tolist() == [f"img{row}" for row in rows]
    np.testing.assert_allclose(store["x"][:], Net()(X[rows]).detach(), atol=1e-5)
    assert "x: Net" in repr(store)


def as_release_0_2_recorded(path):
    record = {"model": "Net", "layer": "body", "pool": "mean"}
    root = encode_root(open_snapshot(path).with_provenance({"x": record}))
    (path / "zarr.json").write_bytes(root)


class TestOneModel:
    @pytest.mark.parametrize("how", [{}, {"on": "id"}])
    @pytest.mark.parametrize(
        ("model", "options", "cause"),
        [
            ({"seed": 1}, {}, "other weights"),
            ({"activation": nn.Tanh}, {}, "other weights"),
            ({}, {"layers": "head"}, "layer is 'body' in one and 'head'"),
            ({}, {"pool": "max"}, "pool is 'mean' in one and 'max'"),
            ({}, {"forward": lambda model, x: model(-x)}, "forward is None"),
        ],
    )
    def test_another_is_refused(self, path, model, options, cause, how):
        fst.torch.extract(Net(), SAMPLES[:20], path, **BODY)
        before = tree(path)
        for samples in (SAMPLES[20:], SAMPLES[:20], Stream(SAMPLES[:20])):
            with pytest.raises(fst.SchemaError, match=cause):
                fst.torch.extract(Net(**model), samples, path, mode="a", **BODY | options | how)
        assert tree(path) == before

    def test_the_same_is_accepted_however_it_runs(self, path):
        fst.torch.extract(Net(), X[:10], path, **BODY)
        fst.torch.extract(nn.DataParallel(Net()), X[10:20], path, mode="a", batch_size=3, **BODY)
        fst.torch.extract(Net(head_seed=1), Stream(X[20:30]), path, mode="a", **BODY)
        with torch.autocast("cpu", torch.bfloat16):
            store = fst.torch.extract(
                Net(), X[30:], path, mode="a", layers="body", pool="mean", device="cpu"
            )
        assert len(store) == 40
        assert "x: Net, layer body, pool mean" in repr(store)

    def test_a_module_that_is_declared_late_and_runs_early_counts(self, path):
        class Late(Net):
            def forward(self, x):
                return self.body(self.head(x))

        for _ in range(2):
            assert len(fst.torch.extract(Late(), SAMPLES, path, **BODY | NEW)) == 40
        with pytest.raises(fst.SchemaError, match="other weights"):
            fst.torch.extract(Late(head_seed=1), SAMPLES, path, mode="a", **BODY)

    def test_functions_are_known_by_their_code(self, path):
        def first(tensor):
            return tensor[:, 0]

        fst.torch.extract(Net(), X, path, pool=lambda t: t[:, 0])
        assert len(fst.torch.extract(Net(), X, path, pool=first, mode="a")) == 80
        with pytest.raises(fst.SchemaError, match="differs in its code"):
            fst.torch.extract(Net(), X, path, pool=lambda t: t[:, 1], mode="a")

    def test_the_digest_that_stores_hold_is_pinned(self, path):
        model = nn.Sequential(nn.Linear(8, 2), nn.ReLU())
        nn.utils.vector_to_parameters(torch.arange(18.0), model.parameters())
        fst.torch.extract(model, X, path)
        assert open_snapshot(path).provenance("x")["weights"] == "0510c5f14ce1c21fb64b75501f04822e"

    def test_release_0_2_is_judged_by_its_names(self, path):
        fst.torch.extract(Net(), X, path, **BODY)
        as_release_0_2_recorded(path)
        with pytest.raises(fst.SchemaError, match="'Net' in one and 'Other'"):
            fst.torch.extract(Other(), X, path, mode="a", **BODY)
        assert "x: Net" in repr(fst.torch.extract(Net(), X, path, mode="a", **BODY))
        with pytest.raises(fst.SchemaError, match="other weights"):
            fst.torch.extract(Net(seed=1), X, path, mode="a", **BODY)

    def test_rows_of_unknown_origin_hide_no_model(self, path):
        fst.write(path, {"x": X.numpy()})
        assert "Net" not in repr(fst.torch.extract(Net(), X, path, mode="a"))
        with pytest.raises(fst.SchemaError, match="other weights"):
            fst.torch.extract(Net(seed=1), X, path, mode="a")

    def test_stores_are_joined_only_if_their_model_is_one(self, tmp_path):
        a, b, c = (
            fst.torch.extract(Net(seed), rows, tmp_path / f"{name}.zarr", **BODY)
            for name, seed, rows in (("a", 0, X[:9]), ("b", 0, X[9:]), ("c", 1, X))
        )
        both = fst.write(tmp_path / "both", fst.open(f"{tmp_path}/[ab].zarr"))
        assert "x: Net, layer body" in repr(both)
        for join in (
            lambda: fst.concat([a, b, c]),
            lambda: fst.open(f"{tmp_path}/*.zarr"),
            lambda: fst.write(tmp_path / "both", c, mode="a"),
        ):
            with pytest.raises(fst.SchemaError, match="other weights"):
                join()
        assert len(fst.write(tmp_path / "both", a, mode="a")) == 49

    def test_the_advice_joins_them_all_the_same(self, path, tmp_path):
        fst.torch.extract(Net(), X, path)
        other = fst.torch.extract(Other(), X, tmp_path / "other")
        assert len(fst.write(path, other.batches(1024), mode="a")) == 80


class TestOnlyWhatIsNew:
    @pytest.mark.parametrize("kind", ["list", "workers", "store", "stream", "collated"])
    def test_only_new_keys_are_run(self, path, tmp_path, kind):
        options = NEW | {"num_workers": 2 * (kind == "workers")}
        if kind == "collated":
            options["collate_fn"] = lambda samples: torch.stack([each["x"] for each in samples])
        source = fst.write(tmp_path / "in", {"x": X, "id": [each["id"] for each in SAMPLES]})

        def run(rows):
            samples, model = [SAMPLES[row] for row in rows], Net()
            data = {"store": source.take(list(rows)), "stream": Stream(samples)}.get(kind, samples)
            return fst.torch.extract(model, data, path, **options), model.seen

        assert run(range(0, 20, 2))[1] == 10
        store, seen = run(range(30))
        assert_holds(store, [*range(0, 20, 2), *range(1, 20, 2), *range(20, 30)])
        before = tree(path)
        assert (seen, run(range(30))[1], len(fst.open(path))) == (20, 0, 30)
        assert kind == "stream" or tree(path) == before

    def test_any_entry_may_be_the_key(self, path):
        samples = [{"x": x, "number": torch.tensor(row)} for row, x in enumerate(X)]
        fst.torch.extract(Net(), samples[:9], path, mode="a", on="number")
        store = fst.torch.extract(Net(), samples, path, mode="a", on="number", attrs={"week": 2})
        assert (store["number"][:].tolist(), store.attrs) == (list(range(40)), {"week": 2})

    def test_a_killed_run_is_continued_by_a_grown_dataset(self, path, monkeypatch):
        def stop(seen):
            if seen >= 16:
                os.kill(os.getpid(), signal.SIGKILL)

        fst.torch.extract(Net(), SAMPLES[:5], path, **NEW)
        monkeypatch.setattr(transaction, "COMMIT_SECONDS", 0)
        job = multiprocessing.get_context("fork").Process(
            target=fst.torch.extract, args=(Net(stop=stop), SAMPLES[:30], path), kwargs=NEW
        )
        job.start()
        job.join()
        kept, model = open_snapshot(path).rows, Net()
        assert 5 < kept < 30
        assert_holds(fst.torch.extract(model, SAMPLES, path, **NEW), range(40))
        assert model.seen == 40 - kept

    def test_a_stopped_run_is_finished_though_nothing_is_new(self, path):
        with pytest.raises(ZeroDivisionError):
            fst.torch.extract(Net(stop=lambda seen: 1 / (seen < 8)), SAMPLES, path, **NEW)
        assert_holds(fst.torch.extract(Net(), SAMPLES[:8], path, **NEW), range(8))
        assert open_snapshot(path).complete

    def test_the_store_is_locked_while_keys_are_read(self, path):
        class Meddling(list):
            def __getitem__(self, row):
                with pytest.raises(fst.StoreLockedError):
                    fst.writer(path, mode="a")
                return super().__getitem__(row)

        assert_holds(fst.torch.extract(Net(), Meddling(SAMPLES[:3]), path, **NEW), range(3))

    @pytest.mark.parametrize(
        ("samples", "options", "message"),
        [
            (SAMPLES + SAMPLES[30:31], {}, "samples 30 and 40 both have 'id' equal to 'img30'"),
            (Stream(SAMPLES + SAMPLES[:1]), {}, "duplicate keys"),
            ([{"x": X[0], "id": 3}], {}, "one type"),
            ([{"x": X[0], "id": 0.5}], {}, "whole number"),
            ([{"x": X[0], "id": None}], {}, "whole number"),
            (X, {}, "on names 'id'"),
            (SAMPLES, {"on": "y"}, "duplicate keys"),
            ([{"x": X[0], "file": "a"}], {"on": "file"}, "'file'"),
            (SAMPLES, {"mode": "x"}, "needs mode='a'"),
            (
                SAMPLES,
                {"collate_fn": lambda s: {"x": torch.ones(len(s), 8), "id": ["a"] * len(s)}},
                "is 'a'",
            ),
        ],
    )
    def test_bad_keys_change_nothing(self, path, samples, options, message):
        fst.torch.extract(Net(), SAMPLES[:5], path, **NEW)
        before = tree(path)
        with pytest.raises(fst.FeatureStoreError, match=message):
            fst.torch.extract(Net(), samples, path, **NEW | options)
        assert tree(path) == before

    def test_ranks_share_and_resume_the_new_keys(self, path, on_ranks):
        def work(rank):
            fst.torch.extract(Net(), SAMPLES[:8], path, **NEW)
            with pytest.raises(fst.SchemaError, match="other weights"):
                fst.torch.extract(Net(seed=1), SAMPLES, path, **NEW)
            with pytest.raises(ZeroDivisionError):
                fst.torch.extract(Net(stop=lambda seen: 1 / (seen < 8)), SAMPLES, path, **NEW)
            model = Net()
            for _ in range(2):
                store = fst.torch.extract(model, SAMPLES, path, **NEW)
            return model.seen, store

        for seen, store in on_ranks(2, work):
            assert seen == 8
            assert_holds(store, range(40))
        assert not list(path.parent.glob("*parts*"))


def test_columns_are_matched_by_key(path):
    rows = [7, 3, 3, 20, 11]
    fst.write(path, {"id": [f"img{row}" for row in rows]})
    options, model = NEW | {"mode": "columns"}, Net()
    with pytest.raises(fst.SchemaError, match=r"1 of the store's rows.*'img20'"):
        fst.torch.extract(model, SAMPLES[:20], path, **options)
    with pytest.raises(ValueError, match="add_columns"):
        fst.torch.extract(model, Stream(SAMPLES), path, **options)
    for _ in range(2):
        assert_holds(fst.torch.extract(model, SAMPLES, path, **options), rows)
    assert model.seen == 5
