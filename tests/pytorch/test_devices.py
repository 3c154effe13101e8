"""What depends on the device. `make test-gpu` runs this on a GPU, and `make test` on the CPU."""

import contextlib
import copy
import dataclasses
import os
import socket
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import featurestore as fst

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
ON_GPU = DEVICE == "cuda"
torch.manual_seed(0)
IMAGES = torch.randn(48, 3, *((64, 64) if ON_GPU else (8, 8)))
CLIPS = [torch.randn(steps, 4) for steps in (5, 2, 7, 7, 1, 3, 6, 4)]


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


@pytest.fixture(scope="module")
def deep():
    """A network that is deep and wide enough for cuDNN to use TF32, and for rounding to grow."""
    torch.manual_seed(0)
    width, depth = (128, 16) if ON_GPU else (8, 2)

    def half():
        return [nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width, momentum=1)]

    blocks = [Residual(*half(), nn.ReLU(), *half()) for _ in range(depth)]
    model = nn.Sequential(nn.Conv2d(3, width, 4, 4), *blocks)
    with torch.no_grad():
        model(IMAGES)
    return model.eval()


@contextlib.contextmanager
def computing_in(precision):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision != "float32"):
        dtype = getattr(torch, precision, None)
        with torch.autocast(DEVICE, dtype, enabled=precision in ("float16", "bfloat16")):
            yield


def error_of(stored, expected):
    expected = expected.detach().float().cpu().numpy()
    assert stored.shape == expected.shape
    return abs(stored - expected).mean() / abs(expected).mean()


def test_the_device_is_there():
    assert torch.ones(1, device=DEVICE).device.type == DEVICE


@pytest.mark.parametrize("precision", ["float32", "tf32", "float16", "bfloat16"])
def test_extraction_is_a_forward_pass(deep, path, precision):
    """Batches that fell back to single rows would warn."""
    on_device = copy.deepcopy(deep).to(DEVICE)
    with computing_in(precision), torch.no_grad():
        for _ in range(2):
            store = fst.torch.extract(deep, IMAGES, path, device=DEVICE, batch_size=16)
        direct = torch.cat([on_device(batch.to(DEVICE)) for batch in IMAGES.split(16)])
    assert error_of(store["x"][:], direct) < 1e-6
    assert next(deep.parameters()).is_cpu


def test_rounding_hides_no_mixing_of_rows(deep, path):
    def mixing(model, images):
        features = model(images)
        return features + 0.01 * features.roll(1, 0)

    with pytest.warns(UserWarning, match="other samples of a batch"):
        store = fst.torch.extract(deep, IMAGES[:8], path, forward=mixing, device=DEVICE)
    on_device = copy.deepcopy(deep).to(DEVICE)
    alone = torch.cat([mixing(on_device, image[None].to(DEVICE)) for image in IMAGES[:8]])
    assert error_of(store["x"][:], alone) < 1e-6


@pytest.mark.parametrize(("first", "then"), [(DEVICE, "cpu"), ("cpu", DEVICE)])
def test_a_run_resumes_on_another_device(deep, path, first, then):
    class Stopping(TensorDataset):
        def __getitem__(self, row):
            if row == stop:
                raise KeyboardInterrupt
            return super().__getitem__(row)

    dataset, stop = Stopping(IMAGES, torch.arange(len(IMAGES))), 40
    with pytest.raises(KeyboardInterrupt):
        fst.torch.extract(deep, dataset, path, device=first, batch_size=16)
    stop = None
    store = fst.torch.extract(deep, dataset, path, device=then, batch_size=16)
    assert store["y"][:].tolist() == list(range(len(IMAGES)))
    assert error_of(store["x"][:], deep(IMAGES)) < (0.02 if ON_GPU else 1e-5)
    with computing_in("float32"):
        assert len(fst.torch.extract(deep, dataset, path, device=DEVICE)) == len(IMAGES)


class Recurrent(nn.GRU):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return super().forward(packed)


class Masking(nn.Linear):
    def forward(self, x, lengths):
        real = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        return super().forward(x) * real[..., None]


@dataclasses.dataclass
class Padded:
    x: torch.Tensor

    def to(self, device):
        return Padded(self.x.to(device))


def with_lengths(clips):
    lengths = torch.tensor([len(clip) for clip in clips])
    return {"x": pad_sequence(clips, batch_first=True), "lengths": lengths}


@pytest.mark.parametrize("kind", ["packing", "masking", "packed", "object"])
def test_each_input_is_on_the_device_that_the_model_needs(path, kind):
    torch.manual_seed(0)
    model = {"packing": Recurrent, "masking": Masking, "packed": nn.GRU}.get(kind, nn.Linear)(4, 3)
    options = {"collate_fn": with_lengths}
    if kind == "packed":
        options = {"collate_fn": lambda clips: pack_sequence(clips, enforce_sorted=False)}
    elif kind == "object":
        options = {
            "collate_fn": lambda clips: Padded(torch.stack([clip.mean(0) for clip in clips])),
            "forward": lambda model, batch: model(batch.x),
        }
    store = fst.torch.extract(model, CLIPS, path, device=DEVICE, pool="mean", **options)
    if isinstance(model, nn.GRU):
        steps = [nn.GRU.forward(model, clip)[0] for clip in CLIPS]
    else:
        steps = [nn.Linear.forward(model, clip) for clip in CLIPS]
    assert error_of(store["x"][:], torch.stack([each.mean(0) for each in steps])) < 2e-3


def test_a_pinning_dataloader_pins_the_inputs(path, monkeypatch):
    pinned, move = [], torch.Tensor.to

    def watched(tensor, *args, **kwargs):
        if tensor.shape == (16, *IMAGES.shape[1:]):
            pinned.append(tensor.is_pinned())
        return move(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", watched)
    warnings.filterwarnings("ignore", ".*no accelerator is found")
    loader = DataLoader(TensorDataset(IMAGES), 16, pin_memory=True, num_workers=1)
    store = fst.torch.extract(nn.Identity(), loader, path, device=DEVICE)
    assert pinned == [ON_GPU] * 3
    np.testing.assert_array_equal(store["x"][:], IMAGES)


@pytest.fixture
def store(path):
    return fst.write(path, {"x": IMAGES.flatten(1), "y": np.arange(len(IMAGES))})


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_pins(store, workers):
    with fst.torch.loader(store, 5, shuffle=True, pin_memory=True, num_workers=workers) as loader:
        batches = [
            (x.is_pinned() and y.is_pinned(), x.to(DEVICE, non_blocking=True), y) for x, y in loader
        ]
    assert {pinned for pinned, _, _ in batches} == {ON_GPU}
    assert all(torch.equal(x.cpu(), IMAGES.flatten(1)[y]) for _, x, y in batches)


def test_transforms_on_the_device_repeat_and_leave_its_generator_alone(store):
    def noisy(batch):
        x, y = batch
        return {"noise": torch.randn_like(x.to(DEVICE)), "y": y}

    def epoch(seed):
        torch.manual_seed(seed)
        options = {"shuffle": True, "seed": 0, "pin_memory": True, "batch_transform": noisy}
        batches = list(fst.torch.loader(store, 16, **options))
        assert all(batch["y"].is_pinned() == ON_GPU for batch in batches)
        after = torch.rand(3, device=DEVICE)
        torch.manual_seed(seed)
        assert torch.equal(after, torch.rand(3, device=DEVICE))
        return torch.stack([batch["noise"] for batch in batches])

    noise = epoch(1)
    assert torch.equal(noise, epoch(2))
    assert not torch.equal(noise[0], noise[1])


def test_two_ranks_extract_and_train(tmp_path):
    loopback = socket.if_indextoname(1)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            # NCCL lets two ranks share a GPU only if it takes them for two hosts.
            own = environment | {"NCCL_HOSTID": rank, "NCCL_IB_DISABLE": "1"}
            command = [sys.executable, __file__, rank, tmp_path]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=own)))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt", map_location="cpu") for rank in "01")
    assert sorted(first["rows"] + second["rows"]) == list(range(len(IMAGES)))
    assert torch.equal(first["weight"], second["weight"])
    assert torch.equal(first["noise"], first["noise again"])
    assert error_of(fst.open(tmp_path / "store")["x"][:], IMAGES.flatten(1).tanh()) < 1e-6


def run_rank(rank, folder):
    """Nothing here sets the current device, as many programs do not."""
    torch.set_num_threads(1)
    device = f"cuda:{rank % torch.cuda.device_count()}" if ON_GPU else "cpu"
    # The first of these is what starts CUDA.
    plain = fst.write(f"{folder}/plain-{rank}", {"x": np.zeros(4)})
    options = {"seed": 0, "batch_transform": lambda _: torch.rand(3, device=device)}
    noise = [next(iter(fst.torch.loader(plain, 4, **options))) for _ in range(2)]

    meeting = {"init_method": f"file://{folder}/meeting", "rank": rank, "world_size": 2}
    dist.init_process_group("nccl" if ON_GPU else "gloo", **meeting)
    dataset = TensorDataset(IMAGES.flatten(1), torch.arange(len(IMAGES)))
    store = fst.torch.extract(nn.Tanh(), dataset, f"{folder}/store", device=device, batch_size=5)
    model = nn.parallel.DistributedDataParallel(nn.Linear(IMAGES[0].numel(), 1).to(device))
    rows, weight = [], model.module.weight
    for x, y in fst.torch.loader(store, 5, shuffle=True, pin_memory=True):
        model(x.to(device)).square().mean().backward()
        weight.data -= 1e-3 * weight.grad
        model.zero_grad()
        rows += y.tolist()
    result = {"rows": rows, "weight": weight.data, "noise": noise[0], "noise again": noise[1]}
    torch.save(result, f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
