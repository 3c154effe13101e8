import gc
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from featurestore._cli.demo import read_fashion_mnist
from featurestore._format import kernel, schema

pytest.register_assert_rewrite("oracles", "safety.damage", "safety.faults", "safety.jobs")

# Tests press Ctrl-C, which a run in a shell's background would ignore.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(autouse=True)
def no_gc_callback_of_hypothesis():
    """Hypothesis leaves one behind, and Python drops a Ctrl-C that arrives while it runs."""
    gc.callbacks[:] = [own for own in gc.callbacks if not own.__module__.startswith("hypothesis")]


@pytest.fixture(autouse=True)
def other_tools_read_every_store(request, tmp_path):
    """Plain zarr, xarray and TensorStore must agree with us on every store that a test leaves."""
    from oracles import assert_other_tools_agree, stores_under

    yield
    if not request.node.get_closest_marker("damages_store"):
        for path in stores_under(tmp_path):
            assert_other_tools_agree(path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["kernel", "numpy"])
def each_decoder(request, monkeypatch):
    """Run a test, and the processes that it starts, with the C kernel and again without."""
    if request.param == "kernel" and not kernel.is_built:
        pytest.skip("the C kernel is not built")
    monkeypatch.setattr(kernel, "in_use", request.param == "kernel")
    monkeypatch.setenv("FEATURESTORE_KERNEL", "" if kernel.in_use else "numpy")


@pytest.fixture
def small_shards(monkeypatch):
    """Shards of 1 KB, so that a few rows fill several. Use it with a `chunk_size` of 256 or so."""
    monkeypatch.setattr(schema, "SHARD_BYTES", 1024)


@pytest.fixture(scope="session")
def fashion_mnist_folder():
    if not FASHION_MNIST.is_dir():
        pytest.skip("needs Debian's package dataset-fashion-mnist")
    return FASHION_MNIST


@pytest.fixture(scope="session")
def fashion_mnist(fashion_mnist_folder):
    """Training images and labels, then test images and labels. Images are 784 uint8 pixels."""
    folder = fashion_mnist_folder
    return *read_fashion_mnist(folder), *read_fashion_mnist(folder, "t10k")
