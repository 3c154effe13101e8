"""Long rows in the loader: `draw`, `crop`, transforms that see whole rows, and memory."""

import itertools
import json
import pickle
import tracemalloc

import numpy as np
import pytest
from oracles import peak_of

import featurestore as fst

MB = 1 << 20
DRAW = {"draw": {"x": 5}, "seed": 2, "memory": "8KB"}


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    path = tmp_path_factory.mktemp("slides") / "slides.zarr"
    rows = [np.stack([np.full(n, n), np.arange(n)], 1).astype("f4") for n in range(1, 41)]
    return fst.write(path, {"x": rows, "y": np.arange(1, 41)}, ragged="x", chunk_size=64)


def bags(batches):
    pairs = (batch.values() if isinstance(batch, dict) else batch for batch in batches)
    return [(int(n), x.tolist()) for xs, y in pairs for x, n in zip(xs, y, strict=True)]


@pytest.mark.parametrize("option", ["draw", "crop"])
@pytest.mark.parametrize(("shuffle", "workers"), [(False, 0), (True, 0), (False, 2), (True, 2)])
def test_ranks_and_workers_give_the_bags_of_batches(slides, option, shuffle, workers):
    options, seen = {option: {"x": 5}, "seed": 2}, [[], []]
    for rank in range(2):
        layout = {"num_workers": workers, "rank": rank, "world_size": 2, "memory": "8KB"}
        with fst.torch.loader(slides, 3, shuffle=shuffle, **layout, **options) as loader:
            for epoch in seen:
                epoch.extend(bags(loader))
    assert list(map(sorted, seen)) == [bags(slides.batches(7, epoch=n, **options)) for n in (0, 1)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_state_resumes_with_the_very_bags(slides, shuffle):
    options = DRAW | {"shuffle": shuffle, "seed": None}
    with fst.torch.loader(slides, 4, **options) as loader:
        batches = iter(loader)
        list(itertools.islice(batches, 3))
        state = json.loads(json.dumps(loader.state_dict()))
        expected = bags(batches), bags(loader)
    with pickle.loads(pickle.dumps(fst.torch.loader(slides, 4, **options))) as resumed:
        resumed.load_state_dict(state)
        assert (bags(resumed), bags(resumed)) == expected
    for other in ({"draw": None}, {"draw": {"x": 6}}, {"draw": None, "crop": {"x": 5}}):
        with pytest.raises(ValueError, match="other draw or crop"):
            fst.torch.loader(slides, 4, **options | other).load_state_dict(state)


def test_a_drawn_column_must_be_loaded(slides):
    with pytest.raises(ValueError, match="columns to load are 'y'"):
        fst.torch.loader(slides, 4, columns="y", **DRAW)


def backwards(sample):
    return sample[0].flip(0), sample[1]


def test_a_transform_comes_between_the_draw_and_max_length(slides):
    drawn = bags(fst.torch.loader(slides, 4, **DRAW))
    loader = fst.torch.loader(slides, 4, transform=backwards, max_length=3, **DRAW)
    assert bags(loader) == [(n, x[::-1][:3]) for n, x in drawn]


def test_a_transform_gets_the_whole_row(slides):
    options, expected = {"transform": backwards, "max_length": 3}, [[40, 39], [40, 38], [40, 37]]
    dataset, padded = (fst.torch.Dataset(slides, pad=pad, **options) for pad in (None, 0.0))
    rows = [dataset[-1][0], dataset[[39]][0][0], padded[-1][0], padded[[39]][0][0]]
    for more in ({}, {"pad": 0.0}, {"collate_fn": lambda samples: [*zip(*samples, strict=True)]}):
        rows.append(next(iter(fst.torch.loader(slides, 40, **options, **more)))[0][-1])
    assert [row.tolist() for row in rows] == [expected] * 7


def test_max_length_leaves_the_features_of_a_pooled_row(slides):
    dataset = fst.torch.Dataset(slides, transform=lambda s: (s[0].amax(0), s[1]), max_length=1)
    assert dataset[-1][0].tolist() == [40, 39]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Rows of 2 MB."""
    rows = [np.full((512, 1024), number, "f4") for number in range(24)]
    data = {"x": rows, "fixed": np.stack(rows), "y": np.arange(24)}
    data["uneven"] = [row[number % 3 :] for number, row in enumerate(rows)]
    path = tmp_path_factory.mktemp("large") / "slides.zarr"
    return fst.write(path, data, ragged=["x", "uneven"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"pad": 0.0},
        {"columns": ("fixed", "y")},
        {"transform": lambda sample: (sample[0][::64].clone(), sample[1])},
        {"num_workers": 1},
    ],
)
def test_large_batches_take_memory_and_one_batch(large, options):
    seen = []
    options = {"shuffle": True, "seed": 0, "memory": "8MB", **options}

    def epochs():
        with fst.torch.loader(large, 8, **options) as loader:
            for _ in range(2):
                for batch in loader:
                    assert [int(x[-1, -1]) for x in batch[0]] == batch[-1].tolist()
                    seen.extend(batch[-1].tolist())
                    del batch

    assert peak_of(epochs) < (8 + 16) * MB
    assert sorted(seen) == sorted([*range(24)] * 2)


@pytest.mark.parametrize("pad", [None, -1.0])
def test_a_loop_adds_only_the_batch_that_it_holds(large, pad):
    options = {"shuffle": True, "seed": 0, "memory": "8MB", "pad": pad}

    def loop(batches):
        for _ in batches:
            pass

    view = large.select("uneven", "y")
    with fst.torch.loader(view, 8, **options) as loader:
        for batches in (loader, view.batches(8, **options)):
            assert peak_of(lambda batches=batches: loop(batches)) < (8 + 2 * 16) * MB


@pytest.mark.parametrize(
    "options", [{}, {"max_length": 9}, {"draw": {"x": 9}}, {"crop": {"x": 9}, "max_length": 4}]
)
def test_batches_that_are_read_alone_are_padded_like_any(slides, options):
    def padded(rows):
        longest = max(map(len, rows))
        return [[*row.tolist(), *[[-1, -1]] * (longest - len(row))] for row in rows]

    options = {"shuffle": True, "seed": 0, "memory": "1KB", **options}
    plain = [batch["x"] for batch in slides.batches(3, **options)]
    expected = [(padded(rows), list(map(len, rows))) for rows in plain]
    loaders = [
        fst.torch.loader(slides, 3, pad=-1, **options, **more)
        for more in ({}, {"dtypes": {"x": "bfloat16"}}, {"num_workers": 1})
    ]
    for batches in (map(dict.values, slides.batches(3, pad=-1, **options)), *loaders):
        assert [(x.tolist(), lengths.tolist()) for x, lengths, _ in batches] == expected
    loaders[-1].close()


def test_a_worker_holds_one_large_batch(large):
    def peak(_):
        return tracemalloc.get_traced_memory()[1]

    options = {"batch_transform": peak, "worker_init_fn": lambda _: tracemalloc.start()}
    with fst.torch.loader(
        large, 8, memory="8MB", num_workers=1, multiprocessing_context="fork", **options
    ) as loader:
        assert 16 * MB < max(loader) < (8 + 16) * MB


def test_ranks_with_no_seed_draw_alike_without_shuffling(slides, on_ranks):
    def work(rank):
        loader = fst.torch.loader(slides, 4, draw={"x": 5})
        return bags(loader), loader.state_dict()["order"]["seed"]

    (head, seed), (tail, _) = on_ranks(2, work)
    assert head + tail == bags(slides.batches(7, draw={"x": 5}, seed=seed))
