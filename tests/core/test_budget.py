"""`memory` holds, and one module divides it. Allocations are counted, and nothing is timed."""

import ast
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_same, peak_of

import featurestore as fst
from featurestore._plan import splits
from featurestore._plan.hashing import derive, mix

MB = 1 << 20


def test_only_the_budget_takes_fractions_of_memory():
    def is_memory(node):
        return getattr(node, "id", getattr(node, "attr", None)) in ("memory", "_memory", "budget")

    found = [
        f"{file}:{node.lineno}"
        for file in Path(fst.__file__).parent.rglob("*.py")
        if file.parts[-2:] != ("_plan", "budget.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mult)
        # Dividing by the size of a row asks how many rows fit, and is no fraction.
        for one, other in [(node.left, node.right), (node.right, node.left)]
        if is_memory(one) and isinstance(other, ast.Constant)
    ]
    assert not found


@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_that_max_length_cuts_are_not_read_whole(path, shuffle):
    rows = [np.full((8000, 16), number, "f4") for number in range(128)]
    store = fst.write(path, {"x": rows}, ragged="x")
    options = {"shuffle": shuffle, "seed": 0, "pad": 0.0, "memory": "8MB"}
    found = []
    assert peak_of(lambda: found.extend(store.batches(64, max_length=8, **options))) < 8 * MB
    whole = [batch["x"][:, :8].copy() for batch in store.batches(1, **options)]
    assert_same(np.concatenate([batch["x"] for batch in found]), np.concatenate(whole))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
def test_long_strings_after_short_ones(path, shuffle, ragged):
    texts = np.array([f"{n}" * (1 if n < 9000 else 10_000) for n in range(10_000)], object)
    with fst.writer(path, chunk_size="4KB", ragged=["text"] * ragged) as writer:
        for ids in np.split(np.arange(len(texts)), [9000]):
            writer.append(id=ids, text=texts[ids, None] if ragged else texts[ids])
    seen = np.zeros(len(texts), int)

    def epoch():
        for batch in fst.open(path).batches(20, shuffle=shuffle, seed=0, memory="16MB"):
            assert np.ravel(batch["text"]).tolist() == texts[batch["id"]].tolist()
            assert len(batch["id"]) == 20
            seen[batch["id"]] += 1

    assert peak_of(epoch) < 16 * MB
    assert (seen == 1).all()


@pytest.mark.parametrize("classes", [1, 3, 700, 40_000])
def test_a_stratified_split_orders_each_class_by_hash(rng, classes):
    codes = np.unique(rng.zipf(1.2, 300_000) % classes, return_inverse=True)[1]
    shares, _ = splits.check_shares([0.7, 0.2, 0, 0.1], len(codes))
    parts = np.concatenate(list(splits.stratified_parts(codes, shares, 3))).astype(int)
    order = np.lexsort((mix(np.arange(len(codes)), derive("split", 3)), codes))
    assert (np.diff(4 * codes[order] + parts[order]) >= 0).all()
    table = np.bincount(4 * codes + parts, minlength=4 * (codes.max() + 1)).reshape(-1, 4)
    assert np.abs(table - np.outer(np.bincount(codes), [0.7, 0.2, 0, 0.1])).max() < 1
