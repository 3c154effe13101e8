"""Ctrl-C and forks in the middle of a loop."""

import subprocess
import sys

import numpy as np

import featurestore as fst


def run(script, path):
    subprocess.run([sys.executable, "-c", script, str(path)], check=True, timeout=200)


def test_ctrl_c_at_any_moment_raises_and_leaves_no_thread(path, each_decoder):
    fst.write(path, {"x": np.ones((3000, 2048), "f4"), "y": np.arange(3000)}, compression="fast")
    script = """
import os, random, signal, sys, threading, time
import featurestore as fst

os.environ["FEATURESTORE_THREADS"] = "3"
signal.signal(signal.SIGINT, signal.default_int_handler)
store, main, kept = fst.open(sys.argv[1]), threading.get_ident(), []
loops = [
    lambda: sum(1 for _ in store.batches(1, shuffle=True, memory="32MB")),
    lambda: sum(1 for _ in store.batches(600)),
    lambda: store["x"][::2],
    lambda: store.verify(),
]
for loop in loops:
    loop()
random.seed(0)
for trial in range(160):
    timer = threading.Timer(random.random() ** 3 / 50, signal.pthread_kill, (main, signal.SIGINT))
    try:
        timer.start()
        loops[trial % len(loops)]()
        time.sleep(20)
        sys.exit(f"Ctrl-C was lost in trial {trial}")
    except KeyboardInterrupt as error:
        kept.append(error)  # As Jupyter does, with all the frames of its traceback.
    left = [thread for thread in threading.enumerate() if thread.name == "featurestore"]
    assert not left, trial
"""
    run(script, path)


def test_a_forked_child_that_goes_on_with_a_loop_gets_an_error(path, each_decoder):
    fst.write(path, np.arange(100_000))
    script = """
import os, sys, featurestore as fst

store = fst.open(sys.argv[1])
for loop in (store.batches(10, shuffle=True, memory="100KB"), store.batches(10, memory="100KB")):
    seen = len(next(loop)["x"])
    if os.fork() == 0:
        try:
            list(loop)
        except fst.FeatureStoreError as error:
            os._exit("forked" not in str(error))
        os._exit(1)
    assert os.wait()[1] == 0
    assert seen + sum(len(batch["x"]) for batch in loop) == 100_000
"""
    run(script, path)
