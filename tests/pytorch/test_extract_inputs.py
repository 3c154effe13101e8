"""What the model is given, which axes are pooled, and checks that cannot be run."""

import collections
import time

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, get_worker_info

import featurestore as fst
from featurestore.torch._extract.job import Job

torch.manual_seed(0)
# All axes have one size, so a shape says nothing.
CUBES = torch.randn(4, 4, 4, 4)
TEXTS = ["a short text", "hello", "two words", "one more text here", "bye"]
TABLE = torch.randn(8, 3) + torch.eye(8)[0, :, None] * 100


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def close(stored, expected):
    np.testing.assert_allclose(stored, expected.detach().numpy(), atol=1e-5, strict=True)


def ids_of(text):
    return torch.tensor([len(word) for word in text.split()])


def tokenize(texts):
    ids = pad_sequence(list(map(ids_of, texts)), batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0}


EMBED = Apply(lambda input_ids, attention_mask: TABLE[input_ids])
MEANS = torch.stack([TABLE[ids_of(text)].mean(0) for text in TEXTS])
CONV, NORM, LINEAR = nn.Conv2d(4, 4, 1), nn.LayerNorm(4), nn.Linear(4, 4)
CONV1, CONV3 = nn.Conv1d(4, 4, 1), nn.Conv3d(4, 4, 1)


class TestPooledAxes:
    def test_channels_last(self, path):
        images = torch.arange(12.0).reshape(1, 2, 2, 3)
        store = fst.torch.extract(nn.LayerNorm(3), images, path, pool="mean")
        np.testing.assert_allclose(store["x"][:], [[-1.2247, 0, 1.2247]], atol=1e-4)

    @pytest.mark.parametrize(
        ("function", "axes"),
        [
            (lambda x: CONV(x).relu(), (2, 3)),
            (lambda x: CONV(x).permute(0, 2, 3, 1).contiguous(), (1, 2)),
            (lambda x: x + LINEAR(NORM(x)), (1, 2)),
            (lambda x: x + LINEAR(NORM(CONV(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2), (2, 3)),
            (lambda x: NORM(x.flatten(1, 2)).view(-1, 4, 4, 4).roll(1, 1), (1, 2)),
            (lambda x: torch.cat([NORM(x), LINEAR(x)], -1), (1, 2)),
            (lambda x: CONV(x).flatten(2), 2),
            (lambda x: CONV(x).flatten(2).mT, 1),
            (lambda x: CONV1(x[:, 0]), 2),
            (lambda x: LINEAR(x[:, 0].mT).mT, 1),
            (lambda x: CONV3(x[..., None]).transpose(1, 2), (1, 3, 4)),
        ],
        ids=[
            "ResNet",
            "SAM",
            "Swin",
            "ConvNeXt",
            "windows",
            "joined",
            "flat",
            "tokens",
            "Conv1d",
            "Mixer",
            "video",
        ],
    )
    def test_the_channels_are_followed_from_the_layers(self, path, function, axes):
        layers, pool = {"mean": "", "max": ""}, {"mean": "mean", "max": "max"}
        store = fst.torch.extract(Apply(function), CUBES, path, layers=layers, pool=pool)
        close(store["mean"][:], function(CUBES).mean(axes))
        close(store["max"][:], function(CUBES).amax(axes))

    def test_steps_that_come_last_are_a_ragged_columns_items(self, path):
        clips = [torch.randn(4, steps) for steps in (4, 4, 7)]
        store = fst.torch.extract(CONV1, clips, path, ragged="x")
        for row, clip in enumerate(clips):
            close(store["x"][row], CONV1(clip).T)

    def test_with_no_layer_to_tell_only_square_maps_are_pooled(self, tmp_path):
        maps = torch.randn(3, 2, 5, 5)
        store = fst.torch.extract(nn.ReLU(), maps, tmp_path / "a", pool="mean")
        close(store["x"][:], maps.relu().mean((2, 3)))
        with pytest.raises(fst.SchemaError, match=r"t.mean\(\(1, 2\)\) for channels last"):
            fst.torch.extract(nn.ReLU(), CUBES, tmp_path / "b", pool="mean")
        store = fst.torch.extract(nn.ReLU(), CUBES, tmp_path / "b", pool=lambda t: t.mean((1, 2)))
        close(store["x"][:], CUBES.relu().mean((1, 2)))


class TestChecksThatFail:
    @pytest.mark.parametrize(
        "error",
        [torch.OutOfMemoryError(), MemoryError(), RuntimeError("CUDA error: device-side assert")],
    )
    def test_a_failure_of_the_machine_lets_no_padding_in(self, path, error):
        def ignoring_the_mask(input_ids, attention_mask):
            if len(input_ids) == 1 and attention_mask.all():
                raise error
            return TABLE[input_ids].mean(1)

        with pytest.raises(type(error)):
            fst.torch.extract(Apply(ignoring_the_mask), TEXTS, path, collate_fn=tokenize)
        assert not path.exists()

    def test_padded_rows_that_cannot_be_checked_are_not_stored(self, path):
        model = Apply(lambda input_ids, attention_mask: TABLE[input_ids].mean(1).squeeze().mT.mT)
        with pytest.raises(RuntimeError, match="batch of one"):
            fst.torch.extract(model, TEXTS, path, collate_fn=tokenize)

    def test_a_model_that_needs_two_rows_is_checked_with_two(self, tmp_path):
        rows, needs_two = CUBES[:, 0, 0], Apply(lambda x: x.squeeze().flatten(1))
        close(fst.torch.extract(needs_two, rows, tmp_path / "a")["x"][:], rows)
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            fst.torch.extract(nn.BatchNorm1d(4, track_running_stats=False), rows, tmp_path / "b")

    def test_a_collate_fn_that_needs_two_samples_is_checked_with_two(self, path):
        def unmasked(texts):
            assert len(texts) > 1
            return tokenize(texts)["input_ids"]

        with pytest.raises(AssertionError):
            fst.torch.extract(nn.Embedding(8, 3), TEXTS, path, collate_fn=unmasked, pool="mean")


class TestRounding:
    """TF32 moves a deep network's output by up to 0.012, and may be used for large batches only."""

    NOISE = 1 + 0.012 * torch.randn(CUBES.shape[1:]).sign()

    def test_batches_may_round_differently_but_not_mix(self, tmp_path):
        rounding = Apply(lambda x: (x * self.NOISE if len(x) > 1 else x).half())
        store = fst.torch.extract(rounding, CUBES, tmp_path / "a")
        close(store["x"][:], rounding(CUBES))
        mixing = Apply(lambda x: (x + 0.012 * x.roll(1, 0)).half())
        with pytest.warns(UserWarning, match="other samples of a batch"):
            store = fst.torch.extract(mixing, CUBES, tmp_path / "b")
        close(store["x"][:], torch.cat([mixing(cube[None]) for cube in CUBES]))

    def test_an_extraction_from_a_gpu_is_the_same_on_a_cpu(self, path, monkeypatch):
        model, describe = Apply(lambda x: x * scale), Job.describe
        with monkeypatch.context() as patch:
            patch.setattr(Job, "describe", lambda *given: describe(*given) | {"device": "cuda"})
            scale = self.NOISE
            fst.torch.extract(model, CUBES, path)
        scale = 1
        close(fst.torch.extract(model, CUBES, path)["x"][:], CUBES * self.NOISE)
        scale = 1.1
        with pytest.raises(FileExistsError, match="differs"):
            fst.torch.extract(model, CUBES, path)


class TestInputs:
    COLUMNS = {"text": TEXTS, "y": [0, 1, 0, 2, 1], "id": list("abcde")}  # noqa: RUF012

    def check(self, store):
        assert set(store.columns) == {"x", "y", "id"}
        close(store["x"][:], MEANS)
        assert [store[name][:].tolist() for name in ("y", "id")] == [*self.COLUMNS.values()][1:]

    @pytest.mark.parametrize("kind", ["store", "frame", "indexed", "dicts"])
    def test_x_names_the_input(self, tmp_path, kind):
        frame = pd.DataFrame(self.COLUMNS, index=[4, 2, 0, 1, 3])
        data = {
            "store": lambda: fst.write(tmp_path / "texts", self.COLUMNS),
            "frame": lambda: frame.rename(columns={"y": "label"}).assign(unused=object()),
            "indexed": lambda: frame.set_index("id"),
            "dicts": lambda: frame.to_dict("records"),
        }[kind]()
        options = {"x": "text", "collate_fn": tokenize, "pool": "mean", "batch_size": 3}
        self.check(fst.torch.extract(EMBED, data, tmp_path / "a", **options))
        self.check(fst.torch.extract(EMBED, data, tmp_path / "a", **options))
        for _ in range(2):
            self.check(fst.torch.extract(EMBED, data, tmp_path / "b", mode="a", on="id", **options))
        with pytest.raises(ValueError, match=r"'txt'.*'text'"):
            fst.torch.extract(EMBED, data, tmp_path / "c", **options | {"x": "txt"})

    def test_several_inputs_go_by_name(self, tmp_path):
        a, b = CUBES[0, 0], CUBES[0, 1]
        store, model = (
            fst.write(tmp_path / "in", {"a": a, "b": b, "x": a}),
            Apply(lambda b, a: a - b),
        )
        close(fst.torch.extract(model, store, tmp_path / "a", x=["a", "b"])["x"][:], a - b)
        close(fst.torch.extract(nn.ReLU(), store, tmp_path / "b", x="b")["x"][:], b.relu())
        with pytest.raises(FileExistsError):
            fst.torch.extract(nn.ReLU(), store, tmp_path / "b", x="a")

    def test_a_frame_needs_its_input_named_and_present(self, path):
        with pytest.raises(ValueError, match=r"x=, from 'text'"):
            fst.torch.extract(EMBED, pd.DataFrame(self.COLUMNS), path, collate_fn=tokenize)
        with pytest.raises(fst.SourceError, match="such as row 1"):
            fst.torch.extract(EMBED, pd.DataFrame({"x": ["a", None]}), path, collate_fn=tokenize)

    def test_a_series_is_read_in_its_order(self, path):
        texts = pd.Series(TEXTS, index=[4, 2, 0, 1, 3])
        close(
            fst.torch.extract(EMBED, texts, path, collate_fn=tokenize, pool="mean")["x"][:], MEANS
        )

    def test_labels_that_collate_fn_leaves_out_are_stored(self, tmp_path):
        def run(name, samples, key):
            options = {"collate_fn": lambda some: tokenize(s[key] for s in some), "pool": "mean"}
            return fst.torch.extract(EMBED, samples, tmp_path / name, **options)

        self.check(run("a", pd.DataFrame(self.COLUMNS).to_dict("records"), "text"))
        assert run("b", list(zip(TEXTS, range(5), strict=True)), 0)["y"][:].tolist() == [*range(5)]

    @pytest.mark.parametrize("with_target", [False, True])
    def test_a_packed_sequence(self, path, with_target):
        gru, clips = nn.GRU(3, 2), [torch.randn(steps, 3) for steps in (3, 3, 3, 2, 5, 1)]

        def pack(clips):
            packed = pack_sequence(clips, enforce_sorted=False)
            return (packed, [len(clip) for clip in clips]) if with_target else packed

        store = fst.torch.extract(gru, clips, path, collate_fn=pack, pool="mean", batch_size=3)
        close(store["x"][:], torch.stack([gru(clip)[0].mean(0) for clip in clips]))
        assert ("y" in store) == with_target

    def test_a_named_tuple_keeps_its_names(self, path):
        pair = collections.namedtuple("Pair", "a b")
        samples = [(pair(cube[0, 0], cube[0, 1]), 0) for cube in CUBES]
        store = fst.torch.extract(Apply(lambda pair: pair.a - pair.b), samples, path)
        close(store["x"][:], CUBES[:, 0, 0] - CUBES[:, 0, 1])

    def test_a_loader_keeps_its_options(self, path, monkeypatch):
        class Stuck(Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, row):
                if get_worker_info():
                    time.sleep(0.5)
                return torch.ones(1)

        seen, start = [], DataLoader.__iter__
        monkeypatch.setattr(DataLoader, "__iter__", lambda own: seen.append(own) or start(own))
        options = {"multiprocessing_context": "fork", "prefetch_factor": 5, "timeout": 0.05}
        loader = DataLoader(Stuck(), num_workers=1, **options)
        with pytest.raises(RuntimeError, match="timed out"):
            fst.torch.extract(nn.ReLU(), loader, path)
        assert seen[-1].prefetch_factor == 5
        assert seen[-1].multiprocessing_context is loader.multiprocessing_context
