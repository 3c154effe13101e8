"""How quickly a large store can be explored, and in how much memory.

The store has 10 GB of raw float32: rows of 2,048 features, about 60% zeros as after a ReLU, written
class by class with 1,000 labels. Each call runs in a fresh process, with the files in the page
cache. The summary, `head` and `embedding` (drawn to a PNG) are timed on their first call, once with
pandas, matplotlib and scikit-learn imported beforehand, as in a notebook, and once without.

A plain read is a loop over `batches` of the one column, 2 million values each. `nearest` is
compared with it on the large store, and on smaller, uncompressed ones that read much faster. Those
times are the best of three. Memory is the rise in peak resident memory during the call.

The map is of the million tokens of `features.py`, in JupyterLab and headless Chromium, whose WebGL
runs in software on the same cores as the kernel. "Drawn" is from running the cell until the last
point is painted, with libraries loaded: the median of three, each after a plain read in the same
kernel. The colours are each token's length, or its text. A click is timed in the page until its
table shows. `--map` measures only these.
"""

import argparse
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import MB, in_fresh_process, machine, measure, print_table

import featurestore as fst

WIDTH = 2048
BLOCK_VALUES = 1 << 23
CLASSES = 1000
DATA = Path(__file__).parent / "data"

# Each gives the seconds from an action until the page shows its result.
UNTIL = """const until = async (began, done) => {
    while (!done()) await new Promise((resolve) => setTimeout(resolve, 10));
    return (performance.now() - began) / 1000;
};"""
DRAW = f"""async ([cell, rows]) => {{ {UNTIL}
    const notebook = jupyterapp.shell.currentWidget.content, began = performance.now();
    notebook.activeCellIndex = 1;
    notebook.activeCell.model.sharedModel.setSource(cell);
    const before = document.querySelector(".featurestore-scatter");
    jupyterapp.commands.execute("notebook:run-cell");
    const drawn = () => document.querySelector(`[data-drawn="${{rows}}"]`) ?? before;
    return until(began, () => drawn() !== before);
}}"""
AWAIT_CLICK = f"""() => {{ {UNTIL}
    const table = () => document.querySelector(".featurestore-selection table"), before = table();
    window.answered = new Promise((resolve) => addEventListener("pointerup", () => {{
        resolve(until(performance.now(), () => table() && table() !== before));
    }}, {{ once: true, capture: true }}));
}}"""
KERNEL = """async (code) => {
    const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
    const reply = await kernel.requestExecute({ code, user_expressions: { out: "seconds" } }).done;
    if (reply.content.status !== "ok") throw new Error(reply.content.evalue);
    return Number(reply.content.user_expressions.out.data["text/plain"]);
}"""
READ = f"""began = time.perf_counter()
for _ in store.select("x").batches({2 * MB} // store["x"].shape[1]): pass
seconds = time.perf_counter() - began"""


def make_store(path, rows, *, width=WIDTH, sparse=True, **options):
    rng = np.random.default_rng(0)
    block = BLOCK_VALUES // width
    noise = rng.standard_normal((block, width), np.float32)
    centres = rng.standard_normal((CLASSES, width), np.float32) / 2 - 0.3
    with fst.writer(path, progress=False, **options) as writer:
        for start in range(0, rows, block):
            y = np.arange(start, min(start + block, rows)) * CLASSES // rows
            x = np.roll(noise[: len(y)], start // block, axis=1) + centres[y]
            writer.append(x=np.maximum(x, 0) if sparse else x, y=y)


def summary(store, memory):
    return repr(store), store._repr_html_()


def head(store, memory):
    return store.head()._repr_html_()


def embedding(store, memory):
    store.plot.embedding("x", color="y").figure.savefig(io.BytesIO(), format="png")


def plain_read(store, memory):
    for _ in store.select("x").batches(2 * MB // store["x"].shape[1], memory=memory):
        pass


def describe(store, memory):
    store["x"].describe(memory=memory)


def describe_by(store, memory):
    store["x"].describe(by="y", memory=memory)


def top(store, memory):
    store["x"].top(10, memory=memory)


def cosine(store, memory):
    store["x"].nearest(store["x"][7], memory=memory)


def l2(store, memory):
    store["x"].nearest(store["x"][7], metric="l2", memory=memory)


def many(store, memory):
    store["x"].nearest(store["x"][:100], memory=memory)


def run(call, path, memory="256MB", *, imported=True, repeats=1):
    """Return the least seconds and the most added memory of a few calls."""
    if imported:
        import dask.base  # noqa: F401
        import matplotlib.pyplot  # noqa: F401
        import pandas  # noqa: F401
        import sklearn.utils.extmath  # noqa: F401
    results = []
    for _ in range(repeats):
        with measure() as result:
            call(fst.open(path), memory)
        results.append(result)
    return min(r.seconds for r in results), max(r.added_mb for r in results)


def time_map(folder, rows):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from browser import notebook_page

    x, words = (np.load(DATA / name, mmap_mode="r") for name in ("tokens.npy", "token-words.npy"))
    columns = {"x": x[:rows], "word": words[:rows], "length": np.strings.str_len(words[:rows])}
    fst.write(folder / "tokens.zarr", columns)
    cells = [
        "import time, featurestore as fst\nstore = fst.open('tokens.zarr')",
        "explorer = store.take(slice(100)).explore()\nexplorer",
    ]
    with notebook_page(folder, cells, viewport={"width": 1500, "height": 1000}) as page:
        page.locator("[data-drawn]").wait_for()
        colors, runs, table = {"none": None, "integers": "length", "text": "word"}, [], []
        # In turns, so that a drift in the machine's speed hits all alike.
        for color in [*colors.values()] * 7:
            cell = f"began = time.perf_counter()\nexplorer = store.explore(sample=None, {color=})"
            cell += "\nseconds = time.perf_counter() - began\nexplorer"
            read = page.evaluate(KERNEL, f"explorer.close()\n{READ}")
            runs.append((read, page.evaluate(DRAW, [cell, rows]), page.evaluate(KERNEL, "")))
        read = np.median(runs, 0)[0]
        for place, name in enumerate(colors):
            _, drawn, kernel = np.median(runs[place :: len(colors)], 0)
            times = (f"{t:.2f} s" for t in (read, kernel, drawn))
            table.append([f"{rows:,}", name, *times, f"{drawn / read:.1f}x", "at most 3x"])
        header = ["Points", "Colour", "Plain read", "In the kernel", "Drawn", "Ratio", "Target"]
        print_table(header, table)

        def clicks(name):
            times = []
            for step in range(7):
                page.evaluate(AWAIT_CLICK)
                position = {"x": 150 + 25 * step, "y": 300}
                page.locator(".featurestore-scatter").click(position=position)
                times.append(page.evaluate("answered"))
            return [name, f"{times[0]:.2f} s", f"{np.median(times[1:]):.2f} s", "under 1 s"]

        table = []
        for name, ticked in (("A sample", False), ("All rows, exactly", True)):
            page.evaluate(KERNEL, "explorer._on_action('clear', '')")
            page.get_by_label("Search all rows").set_checked(ticked)
            table.append(clicks(name))
        fst.build_index(folder / "tokens.zarr", "x")
        table.append(clicks("All rows, through the index"))
        print_table(["A click searches", "First", "Median of the next six", "Target"], table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use a tiny store")
    parser.add_argument("--map", action="store_true", help="measure only the widget's map")
    arguments = parser.parse_args()
    quick = arguments.quick
    rows = (64 * MB if quick else 10 * 1024 * MB) // (4 * WIDTH)
    print(f"{machine()}.\n")
    with tempfile.TemporaryDirectory() as folder:
        time_map(Path(folder), 30_000 if quick else 1_000_000)
    if arguments.map:
        return
    print(f"{rows:,} rows of {WIDTH:,} float32.\n")
    with tempfile.TemporaryDirectory() as folder:
        large = Path(folder, "large.zarr")
        make_store(large, rows)

        table = []
        for call, target in ((summary, 0.1), (head, 0.2), (embedding, 5)):
            times = (in_fresh_process(run, call, large, imported=i)[0] for i in (True, False))
            table.append([call.__name__, *(f"{t:.3f} s" for t in times), f"under {target} s"])
        print_table(["Call", "Libraries loaded", "With their import", "Target"], table)

        table = []
        calls = {"describe": describe, "describe, 1,000 classes": describe_by, "top": top}
        calls |= {"nearest": cosine, "nearest, 100 queries": many}
        for name, call in calls.items():
            for budget in (256, 64):
                seconds, added = in_fresh_process(run, call, large, budget * MB)
                table.append([name, f"{seconds:.1f} s", f"{added:.0f} MB", f"under {budget} MB"])
        print_table(["Call", "Time", "Added memory", "Target (memory=)"], table)

        stores = {"2,048 float32, compressed": large}
        for width, half in ((WIDTH, False), (WIDTH, True), (64, False), (32_768, False)):
            path = Path(folder, f"{width}-{half}.zarr")
            stores[f"{width:,} float{16 if half else 32}, raw"] = path
            options = {"compression": "none", "precision": {"x": "float16" if half else None}}
            count = rows * WIDTH // width // (1 if quick else 8)
            make_store(path, count, width=width, sparse=False, **options)
        table = []
        for name, path in stores.items():
            plain, *times = (
                in_fresh_process(run, call, path, repeats=3)[0] for call in (plain_read, cosine, l2)
            )
            ratios = (f"{t:.2f} s ({t / plain:.2f}x)" for t in times)
            table.append(
                [name, f"{len(fst.open(path)):,}", f"{plain:.2f} s", *ratios, "at most 2x"]
            )
        print_table(
            ["Store", "Rows", "Plain read", "nearest, cosine", "nearest, l2", "Target"], table
        )


if __name__ == "__main__":
    main()
