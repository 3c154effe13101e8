"""A shuffled epoch of `store.explode`, against the same values stored as fixed rows.

    python benchmarks/tokens.py [--quick]

The data is made up: documents of 16 to 255 tokens, each token a float16 vector of normal values
and an id, and a label for each document. The fixed store is the exploded view, written out with the
same options. Both give all five columns in batches of 4,096, with the default `memory`, from a
warm page cache. They take turns, and the best of five epochs counts. The split is the 80% part of a
split by document.
"""

import argparse
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import MB, machine, print_table

import featurestore as fst


def documents(tokens, width):
    generator = np.random.default_rng(0)
    while tokens > 0:
        lengths = generator.integers(16, 256, 64)
        tokens -= lengths.sum()
        yield {
            "x": [generator.standard_normal((n, width), "f4").astype("f2") for n in lengths],
            "input_ids": [generator.integers(50_000, size=n) for n in lengths],
            "y": generator.integers(10, size=len(lengths)),
        }


def rows_a_second(store, epoch):
    start = time.perf_counter()
    for _ in store.batches(4096, shuffle=True, seed=0, epoch=epoch):
        pass
    return len(store) / (time.perf_counter() - start)


def compare(folder, size, width):
    data = documents(size // (2 * width), width)
    docs = fst.write(folder / "docs.zarr", data, ragged=["x", "input_ids"], progress=False)
    tokens = docs.explode("x", "input_ids")
    whole = tokens, fst.write(folder / "fixed.zarr", tokens, progress=False)
    split = [store.split([0.8, 0.2], groups="row")[0] for store in whole]
    for name, pair in (("All", whole), ("A split", split)):
        rates = [[rows_a_second(store, epoch) for store in pair] for epoch in range(5)]
        items, fixed = np.max(rates, axis=0)
        speeds = f"{fixed:,.0f}", f"{items:,.0f} ({items / fixed:.2f}x)", "0.9x"
        yield [width, name, f"{len(pair[0]):,}", *speeds, f"{len(pickle.dumps(pair[0])):,} B"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check the script")
    size = (4 if parser.parse_args().quick else 384) * MB
    print(f"{machine()}. Each store holds {size // MB} MB of vectors.\n")
    table = []
    for width in (64, 768):
        with tempfile.TemporaryDirectory() as folder:
            table += compare(Path(folder), size, width)
    header = ["Width", "View", "Tokens", "Fixed rows a second", "Exploded", "Target", "Its pickle"]
    print_table(header, table)


if __name__ == "__main__":
    main()
