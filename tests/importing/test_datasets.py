import numpy as np
import pytest
import torch
from oracles import assert_holds
from torch.utils import data

import featurestore as fst


class Reusing(data.Dataset):
    def __init__(self, x, y):
        self.x, self.y, self.buffer = x, y, torch.empty(x.shape[1:])

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.buffer.copy_(torch.from_numpy(self.x[i])), int(self.y[i])


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def tensors(x, y):
    return data.TensorDataset(torch.tensor(x), torch.tensor(y))


@pytest.mark.parametrize(
    "build",
    [
        tensors,
        Reusing,
        lambda x, y: data.Subset(tensors(x, y), range(40)),
        lambda x, y: Stream({"x": a, "y": b} for a, b in zip(x, y, strict=True)),
        lambda x, y: data.DataLoader(tensors(x, y), 16),
        lambda x, y: data.DataLoader(tensors(x, y), None),
    ],
)
def test_samples_become_x_and_y(build, path, x, y):
    assert_holds(fst.write(path, build(x, y)), {"x": x, "y": y})


@pytest.mark.parametrize("batch_size", [3, 8])
def test_lists_that_the_default_collate_function_transposes(batch_size, path, x):
    x = x[:24]
    words = [[f"a{row}", f"b{row}", f"c{row}"] for row in range(24)]
    columns = {"x": x, "v": x[:, :, 0], "words": np.array(words), "id": np.array(words)[:, 0]}
    samples = [{name: rows[row].tolist() for name, rows in columns.items()} for row in range(24)]
    assert_holds(fst.write(path, data.DataLoader(samples, batch_size)), columns)


def test_a_list_from_another_collate_function(path, x, y):
    with pytest.raises(fst.SourceError, match=r"Batch 0 .* tuple or a dict"):
        fst.write(path, data.DataLoader(torch.tensor(x), 4, collate_fn=list))
    for collate in (list, lambda samples: data.default_collate([*samples])):
        loader = data.DataLoader(tensors(x, y), 4, collate_fn=collate)
        assert_holds(fst.write(path, loader, mode="w"), {"x": x, "y": y})


def test_ragged_samples_with_text_labels(path, clips):
    dataset = Stream([(torch.tensor(clip), f"c{len(clip)}") for clip in clips])
    with pytest.raises(fst.SourceError, match=r"Sample 1 of the Stream .*ragged=\['x'\]"):
        fst.write(path, dataset)
    assert not path.exists()
    labels = [f"c{len(clip)}" for clip in clips]
    assert_holds(fst.write(path, dataset, ragged="x"), {"x": clips, "y": labels})


def test_samples_of_two_numbers(path):
    assert_holds(fst.write(path, Stream([(0.5, 1), (1.5, 0)])), {"x": [0.5, 1.5], "y": [1, 0]})


def test_a_dataset_as_one_column(path, x, y):
    columns = {"features": data.TensorDataset(torch.tensor(x)), "y": y}
    assert_holds(fst.write(path, columns), {"features": x, "y": y})


def test_an_error_in_a_dataset_stays_its_own_and_leaves_nothing(path):
    def samples():
        yield np.zeros(3)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fst.write(path, Stream(samples()))
    with pytest.raises(fst.SourceError, match="no samples"):
        fst.write(path, Stream([]))
    assert not path.exists()
