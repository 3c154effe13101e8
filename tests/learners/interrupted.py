"""A program that presses Ctrl-C on itself at many moments of a training, and checks each outcome.

It runs in a process of its own, since one way to fail is to abort Python.
"""

import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
from sklearn.neural_network import MLPClassifier

import featurestore as fst

FOREVER = 100_000


def boost(store, caches, steps):
    params = {"objective": "multi:softprob", "max_depth": 2, "max_bin": 16, "nthread": 1}
    evals = [(store.take(slice(200)), "val")]
    fst.xgboost.train(params, store, num_boost_round=steps, evals=evals, cache_dir=caches)


def perceptron(store, caches, steps):
    fst.sklearn.fit(MLPClassifier(16, batch_size=20), store, epochs=steps)


def press_after(seconds):
    time.sleep(seconds)
    os.kill(os.getpid(), signal.SIGINT)


def running():
    """Python's threads, and those of xgboost, which Python does not know."""
    return threading.active_count(), psutil.Process().num_threads()


def main(name, folder, presses):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    columns = {"x": rng.standard_normal((2000, 40), np.float32), "y": rng.integers(0, 3, 2000)}
    store, caches = fst.write(Path(folder, "s.zarr"), columns), Path(folder, "caches")
    caches.mkdir()
    train = globals()[name]
    for _ in range(2):
        start = time.monotonic()
        train(store, caches, 2)
    moments = np.linspace(0, time.monotonic() - start, int(presses))
    before = running()
    for moment in moments:
        finger = threading.Thread(target=press_after, args=(moment,))
        try:
            finger.start()
            train(store, caches, FOREVER)
        except KeyboardInterrupt as error:
            sys.last_value = error  # A notebook keeps the last error, with all its frames.
        else:
            sys.exit(f"Ctrl-C at {moment:.4f} s was lost")
        finger.join()
        deadline = time.monotonic() + 10
        while any(now > then for now, then in zip(running(), before, strict=True)):
            assert time.monotonic() < deadline, (moment, running(), before, sys.last_value)
            time.sleep(0.001)
        assert not list(caches.iterdir())
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


if __name__ == "__main__":
    main(*sys.argv[1:])
