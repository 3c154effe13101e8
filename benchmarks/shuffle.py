"""One epoch of SGD on rows that were written class by class, against a full shuffle.

The rows are a class's random centre plus noise, in float32. The model is a softmax regression, in
batches of 256, and its accuracy is on fresh rows, as the mean over `--seeds`. "Full shuffle" is a
store of the same rows, written in the order of NumPy's permutation.
Speeds are those on the sorted store over those on that one: with
training, and for reading alone, at its best of three. The object store is moto's S3 server on
loopback, with 20 ms added to each request. An MB is 2**20 bytes as the server sent them.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import MB, machine, print_table

import featurestore as fst
from featurestore._format import schema
from featurestore._read import remote

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from s3_server import S3Server

BATCH = 256


@dataclass
class Case:
    classes: int
    rows: int
    width: int
    # The centres' deviation, for noise of 1, and the learning rate.
    signal: float
    rate: float
    memory: str = "256MB"
    is_remote: bool = False

    def draw(self, y, seed):
        centres = np.random.default_rng(0).standard_normal((self.classes, self.width), "float32")
        x = np.random.default_rng(seed).standard_normal((len(y), self.width), "float32")
        for start in range(0, len(y), 8192):
            x[start : start + 8192] += self.signal * centres[y[start : start + 8192]]
        return x


CASES = {
    "disk": Case(5000, 60, 384, signal=0.255, rate=4.0),
    "object store": Case(1000, 400, 256, signal=0.30, rate=0.5, is_remote=True),
    "little memory": Case(1000, 150, 64, signal=0.62, rate=1.0, memory="12MB"),
}


def train(case, batches):
    weights = np.zeros((case.width, case.classes), "float32")
    for batch in batches:
        x, y = batch["x"], batch["y"]
        chances = x @ weights
        chances -= chances.max(1, keepdims=True)
        np.exp(chances, out=chances)
        chances /= chances.sum(1, keepdims=True)
        chances[np.arange(len(y)), y] -= 1
        weights -= (x.T * (case.rate / BATCH)) @ chances
    return weights


def accuracy(case, weights):
    y = np.arange(20_000) % case.classes
    parts = np.array_split(case.draw(y, 2), 20)
    return np.mean(np.concatenate([(x @ weights).argmax(1) for x in parts]) == y)


def permuted(x, y):
    order = np.random.default_rng(3).permutation(len(y))
    for rows in np.array_split(order, 32):
        yield {"x": x[rows], "y": y[rows]}


def run(case, seeds, clock, stack):
    y = np.arange(case.classes * case.rows) // case.rows
    x, server, options = case.draw(y, 1), None, None
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    if case.is_remote:
        server = stack.enter_context(contextlib.closing(S3Server()))
        folder, options = server.new_bucket(), server.options
    by_class, mixed = (
        fst.write(f"{folder}/{name}.zarr", data, storage_options=options, progress=False)
        for name, data in (("sorted", {"x": x, "y": y}), ("mixed", permuted(x, y)))
    )
    del x

    def epoch(store, consume, seed=0):
        if server:
            remote.forget()
            server.reset()
            server.delay = 0.02
        start = clock()
        result = consume(store.batches(BATCH, shuffle=True, seed=seed, memory=case.memory))
        return clock() - start, result

    def reading(store):
        return min(epoch(store, lambda b: sum(1 for _ in b))[0] for _ in range(1 if server else 3))

    def training(store):
        runs = [epoch(store, lambda batches: train(case, batches), seed) for seed in range(seeds)]
        return np.mean([(seconds, accuracy(case, weights)) for seconds, weights in runs], axis=0)

    (full_seconds, full), (seconds, reached) = training(mixed), training(by_class)
    traffic = ["", ""]
    if server:
        sent, requests = sum(seen.size for seen in server.seen), len(server.seen)
        stored = server.fs.du(f"{folder}/sorted.zarr")
        traffic = [f"{sent / stored:.2f}", f"{requests / sent * MB:.2f}"]
    return [
        f"{reached:.3f}",
        f"{full:.3f}",
        f"{full_seconds / seconds:.2f}",
        f"{reading(mixed) / reading(by_class):.2f}",
        *traffic,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"some of {list(CASES)}")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--cpu", action="store_true", help="compare CPU time, on a busy machine")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    clock = time.process_time if arguments.cpu else time.perf_counter
    print(f"{machine()}. Targets: within 0.01, 0.5 of the speed, 2 requests an MB.\n")
    table = []
    for name in arguments.cases:
        case = CASES[name]
        if arguments.quick:
            case.classes, case.memory = case.classes // 20, "2MB"
        # moto copies a whole shard to answer any request, so there they are smaller.
        schema.SHARD_BYTES = (16 if case.is_remote else 64) * MB
        with contextlib.ExitStack() as stack:
            figures = run(case, arguments.seeds, clock, stack)
        table.append([name, f"{case.classes:,}, {case.rows}, {case.width}", *figures])
    header = ["Case", "Classes, rows each, features", "Sorted", "Full shuffle"]
    speeds = ["Speed, training", "Speed, reading", "Bytes fetched ÷ stored", "Requests per MB"]
    print_table([*header, *speeds], table)


if __name__ == "__main__":
    main()
