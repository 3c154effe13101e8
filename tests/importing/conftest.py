import numpy as np
import pytest


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def x(rng):
    return rng.normal(size=(40, 3, 5)).astype(np.float32)


@pytest.fixture
def y():
    return np.arange(40) % 7


@pytest.fixture
def clips(rng):
    return [rng.normal(size=(n, 4)).astype(np.float32) for n in (3, 0, 9, 1, 4, 7, 2, 5, 8, 6)]
