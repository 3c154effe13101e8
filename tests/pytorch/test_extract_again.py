"""Running an extraction again, adding columns to one, and the record of what made each column."""

import contextlib
import random

import numpy as np
import pytest
import torch
from oracles import tree
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import featurestore as fst
from featurestore._format.metadata import encode_root
from featurestore._read.opening import open_snapshot

ROWS = 40
X = torch.randn(ROWS, 3, 8, generator=torch.Generator().manual_seed(0))
DATASET = TensorDataset(X, torch.arange(ROWS))
MORE = {"layers": {"early": "first"}, "pool": "last", "mode": "columns", "batch_size": 5}


class Net(nn.Module):
    def __init__(self, limit=ROWS + 1, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.scale, self.order, self.shift = 1.0, list(range(8)), torch.zeros(8)
        self.seen, self.limit = 0, limit

    def forward(self, x):
        if self.seen >= self.limit:
            raise ZeroDivisionError
        self.seen += len(x)
        return self.second(self.first(x * self.scale + self.shift))[..., self.order]


def close(stored, expected):
    np.testing.assert_allclose(stored, expected.detach().numpy(), atol=1e-5, strict=True)


def begin(path, finished, dataset=DATASET, **options):
    with contextlib.nullcontext() if finished else pytest.raises(ZeroDivisionError):
        model = Net() if finished else Net(limit=15)
        fst.torch.extract(model, dataset, path, **{"batch_size": 5} | options)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("change", ["code", "number", "list", "tensor", "bfloat16", "float16"])
def test_what_no_fingerprint_sees_is_refused(path, monkeypatch, change, finished):
    begin(path, finished)
    before, model, around = tree(path), Net(), contextlib.nullcontext()
    if change == "code":
        monkeypatch.setattr(Net, "forward", lambda self, x: self.second(self.first(x).relu()))
    elif change == "number":
        model.scale = 1.01
    elif change == "list":
        model.order.reverse()
    elif change == "tensor":
        model.shift[3] = 0.1
    else:
        around = torch.autocast("cpu", getattr(torch, change))
    with around, pytest.raises(FileExistsError, match=r'other values.*mode="w"'):
        fst.torch.extract(model, DATASET, path)
    assert tree(path) == before


def test_autocast_must_stay_on_once_it_was(path):
    with torch.autocast("cpu", torch.float16):
        for size in (3, 64):
            assert len(fst.torch.extract(Net(), DATASET, path, batch_size=size)) == ROWS
    with pytest.raises(FileExistsError, match="autocast was float16 for 'x', and is off"):
        fst.torch.extract(Net(), DATASET, path)


@pytest.mark.parametrize("changed", ["x", "y"])
def test_a_file_that_changed_under_its_name(path, changed):
    files = {"x": X.clone(), "y": torch.arange(ROWS)}

    class Files(torch.utils.data.Dataset):
        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            return files["x"][row], files["y"][row]

    begin(path, True, Files())
    files[changed][20:] += 1
    with pytest.raises(FileExistsError, match=f"'{changed}' differs"):
        fst.torch.extract(Net(), Files(), path)


@pytest.mark.parametrize("precision", [None, "float16", "bfloat16", "int8", fst.KeepBits(3)])
def test_rounding_is_no_change(path, precision):
    options, model = {"precision": {"x": precision}, "ragged": "x"}, Net()
    begin(path, False, **options)
    model.scale = 1 + 1e-4
    assert len(fst.torch.extract(model, DATASET, path, batch_size=7, **options)) == ROWS
    assert model.seen == ROWS - 15
    model.scale = 1.05
    with pytest.raises(FileExistsError):
        fst.torch.extract(model, DATASET, path, **options)


def test_a_rare_augmentation_and_a_random_model_are_known_by_their_fingerprints(tmp_path):
    class Flipping(torch.utils.data.Dataset):
        chance = 1.0

        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            return -X[row] if row > 3 and random.random() < self.chance else X[row]

    begin(tmp_path / "a", True, Flipping())
    Flipping.chance = 0.1
    assert len(fst.torch.extract(Net(), Flipping(), tmp_path / "a")) == ROWS
    for _ in range(2):
        begin(tmp_path / "b", True, forward=lambda model, x: nn.functional.dropout(model(x)))


def test_augmented_inputs_do_not_hide_changed_labels(path):
    labels = list(range(ROWS))

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            return X[row] + random.random(), labels[row]

    for _ in range(2):
        begin(path, True, Noisy())
    labels[-1] = 0
    with pytest.raises(FileExistsError, match="'y' differs"):
        fst.torch.extract(Net(), Noisy(), path)


def test_an_unfinished_append_is_checked_from_its_own_first_row(path):
    fst.write(path, {"x": -X[:7], "y": np.arange(7)})
    begin(path, False, mode="a")
    changed = Net()
    changed.scale = 2
    with pytest.raises(FileExistsError, match="other values"):
        fst.torch.extract(changed, DATASET, path, mode="a")
    store = fst.torch.extract(Net(), DATASET, path, mode="a")
    close(store["x"][7:], Net()(X))
    assert "Net" not in repr(store)


def test_the_parts_of_ranks_are_checked(path, on_ranks):
    def work(rank):
        begin(path, False)
        changed = Net()
        changed.scale += rank
        with pytest.raises(FileExistsError, match="other values"):
            fst.torch.extract(changed, DATASET, path)
        return repr(fst.torch.extract(Net(), DATASET, path))

    assert all("x: Net" in summary for summary in on_ranks(2, work))


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("was_on", [False, True])
def test_autocast_must_not_change_in_an_append_to_other_rows(path, was_on, recorded):
    fst.write(path, {"x": -X[:7], "y": np.arange(7)})
    with torch.autocast("cpu", torch.bfloat16, enabled=was_on):
        begin(path, False, mode="a")
    if not recorded:
        # As release 0.2 left it.
        root = encode_root(open_snapshot(path).with_provenance({"x": None}))
        (path / "zarr.json").write_bytes(root)
    other = torch.autocast("cpu", torch.bfloat16, enabled=not was_on)
    with other, pytest.raises(FileExistsError, match="other values"):
        fst.torch.extract(Net(), DATASET, path, mode="a")
    with torch.autocast("cpu", torch.bfloat16, enabled=was_on):
        assert len(fst.torch.extract(Net(), DATASET, path, mode="a")) == 7 + ROWS


def test_the_summary_says_what_made_each_column(path):
    model = Net()
    model.name_or_path = "org/<b>net"
    layers, pool = {"x": "first", "top": "second"}, {"x": "mean", "top": lambda t: t[:, 0]}
    fst.torch.extract(model, DATASET, path, layers=layers, pool=pool)
    store = fst.add_columns(path, {"other": np.zeros(ROWS)})
    assert "x: Net (org/<b>net), layer first, pool mean" in repr(store)
    assert "top: Net (org/<b>net), layer second, pool lambda()" in repr(store["top"])
    assert "org/&lt;b&gt;net" in store._repr_html_()
    assert "Net" not in repr(store["other"])
    assert store.attrs == {}
    assert "x: Net" not in repr(fst.add_columns(path, {"x": X}, overwrite=True))


class TestColumns:
    @pytest.fixture(autouse=True)
    def extracted(self, path):
        begin(path, True)

    def assert_added(self, store, path):
        assert store.columns == ("x", "y", "early")
        close(store["early"][:], Net().first(X)[:, -1])
        assert "early: Net, layer first, pool last" in repr(store)
        assert not list(path.parent.glob("*parts*"))

    def test_they_are_added_once_and_the_rest_is_left_alone(self, path):
        shards = tree(path / "x"), tree(path / "y")
        self.assert_added(fst.torch.extract(Net(), DATASET, path, **MORE), path)
        assert (tree(path / "x"), tree(path / "y")) == shards
        before, model = tree(path), Net()
        self.assert_added(fst.torch.extract(model, DATASET, path, **MORE), path)
        self.assert_added(fst.torch.extract(model, DATASET, path), path)
        assert (model.seen, tree(path)) == (0, before)

    def test_a_stopped_run_changes_nothing_and_resumes_after_other_work(self, path):
        before, model = tree(path), Net()
        begin(path, False, **MORE)
        assert tree(path) == before
        # As when a notebook is run from its top.
        begin(path, True)
        begin(path, True, **MORE | {"layers": {"late": "second"}})
        fst.drop_columns(path, "late")
        self.assert_added(fst.torch.extract(model, DATASET, path, **MORE), path)
        assert model.seen == ROWS - 15

    def test_rows_that_waited_for_another_store_are_dropped(self, path):
        model = Net()
        begin(path, False, **MORE)
        begin(path, True, mode="w")
        self.assert_added(fst.torch.extract(model, DATASET, path, **MORE), path)
        assert model.seen == ROWS

    @pytest.mark.parametrize("finished", [False, True])
    def test_a_changed_model_is_refused(self, path, finished):
        begin(path, finished, **MORE)
        model = Net()
        model.scale = 2
        advice = "drop_columns" if finished else "Delete .*fst-parts"
        with pytest.raises(FileExistsError, match=advice):
            fst.torch.extract(model, DATASET, path, **MORE)

    def test_a_dropped_column_is_added_again(self, path):
        options = MORE | {"layers": {"early": "first", "late": "second"}, "attrs": {"note": 1}}
        fst.torch.extract(Net(), DATASET, path, **options)
        fst.drop_columns(path, "early")
        store = fst.torch.extract(Net(), DATASET, path, **options)
        assert (store.columns, store.attrs) == (("x", "y", "late", "early"), {"note": 1})

    def test_kept_entries_and_an_iterable(self, path):
        class Stream(IterableDataset):
            def __iter__(self):
                return ({"x": x, "file": f"{row}.wav"} for row, x in enumerate(X))

        store = fst.torch.extract(Net(), Stream(), path, keep="file", **MORE)
        assert store["file"][7] == "7.wav"
        close(store["early"][:], Net().first(X)[:, -1])
        with pytest.raises(ValueError, match="num_workers=1"):
            fst.torch.extract(Net(), Stream(), path, num_workers=2, **MORE)

    @pytest.mark.parametrize("labels", [[*range(ROWS - 2), 39, 38], list(map(str, range(ROWS)))])
    def test_other_labels_are_refused_unless_they_are_left_out(self, path, labels):
        before = tree(path)
        with pytest.raises(fst.SchemaError, match=r"'y' differs.*leave 'y' out"):
            fst.torch.extract(Net(), list(zip(X, labels, strict=True)), path, **MORE)
        assert tree(path) == before
        assert not list(path.parent.glob("*parts*"))
        close(fst.torch.extract(Net(), X, path, **MORE)["early"][:], Net().first(X)[:, -1])

    def test_a_reordered_view_is_refused_though_it_has_no_labels(self, path):
        rows = fst.open(path).select("x")
        with pytest.raises(fst.SchemaError, match=r"another order.*whole store"):
            fst.torch.extract(Net(), rows.take(np.arange(ROWS)[::-1]), path, **MORE)
        close(
            fst.torch.extract(Net(), rows, path, **MORE)["early"][:], Net().first(Net()(X))[:, -1]
        )

    def test_ids_decide_the_order_where_labels_were_corrected(self, path):
        fst.add_columns(path, {"id": [f"clip{row}" for row in range(ROWS)]})
        samples = [{"x": x, "y": 0, "id": f"clip{row}"} for row, x in enumerate(X)]
        with pytest.raises(fst.SchemaError, match="'id' differs"):
            fst.torch.extract(Net(), samples[::-1], path, **MORE)
        with pytest.raises(fst.SchemaError, match=r"'y' differs.*on=.id"):
            fst.torch.extract(Net(), samples, path, **MORE)
        store = fst.torch.extract(Net(), samples, path, on="id", **MORE)
        assert store["y"][:].tolist() == list(range(ROWS))
        close(store["early"][:], Net().first(X)[:, -1])

    def test_labels_are_compared_as_they_are_stored(self, tmp_path):
        rounded, targets = tmp_path / "rounded", X[:, 0, 0]
        begin(rounded, True, TensorDataset(X, targets), precision={"y": "float16"})
        with pytest.raises(fst.SchemaError, match="'y' differs"):
            fst.torch.extract(Net(), TensorDataset(X, targets.flip(0)), rounded, **MORE)
        assert "early" in fst.torch.extract(Net(), TensorDataset(X, targets), rounded, **MORE)

        masks = torch.arange(3) <= torch.arange(ROWS)[:, None] % 3
        padded = [{"x": x, "attention_mask": m, "y": m * 5} for x, m in zip(X, masks, strict=True)]
        begin(tmp_path / "ragged", True, padded, ragged=["x", "y"])
        assert "early" in fst.torch.extract(Net(), padded, tmp_path / "ragged", **MORE)

    @pytest.mark.parametrize(
        ("options", "error", "message"),
        [
            ({"layers": "first"}, FileExistsError, "already has 'x'"),
            ({"layers": None}, FileExistsError, "already has 'x'"),
            ({"layers": {"y": "first"}}, FileExistsError, "already has 'y'"),
            ({"dataset": X[1:]}, fst.SchemaError, "40 rows, but the dataset has 39"),
            ({"path": "nowhere.zarr"}, FileNotFoundError, "nowhere"),
            ({"mode": "column"}, ValueError, "'columns'"),
        ],
    )
    def test_bad_input_changes_nothing(self, path, options, error, message):
        before, model = tree(path), Net()
        with pytest.raises(error, match=message):
            fst.torch.extract(model, **{"dataset": DATASET, "path": path} | MORE | options)
        assert tree(path) == before
        assert model.seen <= 5
        assert not list(path.parent.glob("*parts*"))

    def test_an_unfinished_extraction_takes_none(self, tmp_path):
        begin(tmp_path / "other", False)
        with pytest.raises(FileExistsError, match="unfinished"):
            fst.torch.extract(Net(), X[:15], tmp_path / "other", **MORE)

    def test_ranks_share_and_resume_them(self, path, on_ranks):
        def work(rank):
            begin(path, False, **MORE)
            model = Net()
            for _ in range(2):
                store = fst.torch.extract(model, DATASET, path, **MORE)
            return model.seen, store

        for seen, store in on_ranks(2, work):
            assert seen == 5
            self.assert_added(store, path)
