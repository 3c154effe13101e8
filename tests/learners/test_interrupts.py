"""Ctrl-C while a learner trains always raises KeyboardInterrupt, and leaves nothing running."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import xgboost as xgb
from oracles import our_threads
from sklearn.linear_model import SGDRegressor

import featurestore as fst

X = np.random.default_rng(0).standard_normal((200, 4))


def press_and_swallow():
    with suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


class Swallower(SGDRegressor):
    def __init__(self, calls=None):
        super().__init__()
        self.calls = calls

    def partial_fit(self, x, y):
        self.calls.append(1)
        press_and_swallow()
        return super().partial_fit(x, y)


@pytest.mark.parametrize(("learner", "presses"), [("boost", 40), ("perceptron", 15)])
def test_at_any_moment(learner, presses, tmp_path):
    program = Path(__file__).with_name("interrupted.py")
    command = [sys.executable, program, learner, tmp_path, str(presses)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, check=False)
    assert done.returncode == 0, done.stderr


def test_a_learner_that_swallows_it_gets_no_further_batch():
    model = Swallower([])
    with pytest.raises(KeyboardInterrupt):
        fst.sklearn.fit(model, X, y=X[:, 0], batch_size=10)
    assert model.calls == [1]
    assert not hasattr(model, "coef_")
    assert not our_threads()


def test_a_callback_that_swallows_it_gets_no_further_round():
    rounds = []

    class Callback(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            rounds.append(epoch)
            press_and_swallow()

    with pytest.raises(KeyboardInterrupt):
        fst.xgboost.train({"nthread": 1}, X, y=X[:, 0], callbacks=[Callback()])
    assert rounds == [0]


def test_the_programs_own_handler_decides():
    presses = []
    before = signal.signal(signal.SIGINT, handler := lambda *_: presses.append(1))
    try:
        model = fst.sklearn.fit(Swallower([]), X, y=X[:, 0], batch_size=50, epochs=1)
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(model.calls) == len(presses) == 4


def test_training_on_a_thread_that_gets_no_signals():
    with ThreadPoolExecutor(1) as pool:
        booster = pool.submit(fst.xgboost.train, {"nthread": 1}, X, y=X[:, 0]).result()
    assert booster.num_boosted_rounds() == 10
