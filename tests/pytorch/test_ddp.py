import itertools
import json

import numpy as np
import pytest
import torch
import torch._dynamo  # Or else every forked rank takes seconds to import it for its optimizer.
import torch.distributed as dist

import featurestore as fst

ROWS = 161
OPTIONS = {"columns": ("x", "y", "row"), "shuffle": True, "memory": "12KB"}


@pytest.fixture
def store(path, rng):
    x = rng.normal(size=(ROWS, 4)).astype("f4")
    return fst.write(path, {"x": x, "y": x.sum(1), "row": np.arange(ROWS)}, chunk_size=128)


def train(batches):
    """Return the rows seen and the final weights."""
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    for x, y, rows in batches:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x)[:, 0], y).backward()
        optimizer.step()
        seen += rows.tolist()
    return seen, model.module.weight.tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_two_ranks_with_no_seed_end_with_equal_weights(store, on_ranks, workers):
    def work(rank):
        # 161 rows are eight whole batches for each rank and one row, which would hang DDP.
        with fst.torch.loader(store, 10, num_workers=workers, **OPTIONS) as loader:
            assert len(loader) == 8
            seen, weights = train(itertools.chain(loader, loader, loader))
        evaluated = [row for (rows,) in fst.torch.loader(store, 10, columns="row") for row in rows]
        alone = fst.torch.loader(store, 10, rank=0, world_size=1, shuffle=True)
        assert len(list(alone)) == 17
        return np.reshape(seen, (3, 80)), weights, [row.item() for row in evaluated]

    (first, weights, head), (second, others, tail) = on_ranks(2, work)
    assert weights == others
    np.testing.assert_allclose(weights, 1, atol=0.05)
    epochs = np.hstack([first, second])
    assert [len(set(epoch)) for epoch in epochs] == [ROWS - 1] * 3
    assert set(epochs.flat) == set(range(ROWS))
    assert head + tail == list(range(ROWS))


def test_a_run_stopped_mid_epoch_resumes_on_one_rank_and_on_three(store, on_ranks):
    def start(rank):
        with fst.torch.loader(store, 10, num_workers=2, **OPTIONS) as loader:
            return train(itertools.islice(loader, 3))[0], json.dumps(loader.state_dict())

    def resume(rank):
        loader = fst.torch.loader(store, 10, **OPTIONS)
        loader.load_state_dict(json.loads(state))
        return *train(loader), train(loader)[0]

    (first, state), (second, other_state) = on_ranks(2, start)
    assert state == other_state
    for ranks in (1, 3):
        rests, weights, following = zip(*on_ranks(ranks, resume), strict=True)
        assert all(own == weights[0] for own in weights)
        seen = [*first, *second, *itertools.chain(*rests)]
        assert len(set(seen)) == len(seen) == ROWS - (ROWS - 60) % ranks
        assert len(set(itertools.chain(*following))) == ROWS - ROWS % ranks


def rows_of(loader):
    return [row for *_, rows in loader for row in rows.tolist()]


def test_under_torchrun_ranks_share_the_rows_before_there_is_a_group(store, on_ranks):
    def work(rank):
        shuffled = fst.torch.loader(store, 10, **OPTIONS)
        epochs = [rows_of(shuffled)]
        assert not dist.is_initialized()
        stored = rows_of(fst.torch.loader(store, 10, columns="row"))
        assert rows_of(fst.torch.loader(store, 10, columns="row", world_size=1)) == [*range(ROWS)]
        if rank:
            next(iter(fst.torch.loader(store, 10, **OPTIONS)))  # It must not wait for rank 0.
        dist.init_process_group("gloo")
        return [*epochs, rows_of(shuffled), rows_of(fst.torch.loader(store, 10, **OPTIONS))], stored

    (first, head), (second, tail) = on_ranks(2, work, group=False)
    assert head + tail == list(range(ROWS))
    for ours, theirs in zip(first, second, strict=True):
        assert len(ours) == len(theirs) == len(set(ours + theirs)) / 2 == ROWS // 2


def test_ranks_agree_on_a_seed_in_a_group_that_cannot_send_from_the_cpu(store, on_ranks):
    def work(rank):
        dist.init_process_group("cuda:gloo")  # Like NCCL, it has a backend for GPUs only.
        with pytest.raises(RuntimeError, match="cpu"):
            dist.broadcast(torch.zeros(1), 0)
        own = store.take(slice(rank, rank + 20))  # The ranks' data need not be the same.
        assert len(rows_of(fst.torch.loader(own, 10, **OPTIONS))) == 10
        return rows_of(fst.torch.loader(store, 10, **OPTIONS))

    first, second = on_ranks(2, work, group=False)
    assert len(first + second) == len(set(first + second)) == ROWS - 1
