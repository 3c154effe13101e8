import pickle
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from oracles import assert_same

import featurestore as fst
from featurestore._format import kernel

NASTY = "<script>alert(1)</script> $a$ & {{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def data(rng):
    return {
        "x": rng.normal(size=(100, 4, 8)).astype("f4"),
        "y": np.arange(100) % 7,
        "name": np.array([f"n{i % 3}" for i in range(100)], object),
        "clip": [rng.normal(size=(i % 5, 2)) for i in range(100)],
    }


@pytest.fixture
def store(path, data):
    return fst.write(path, data, ragged=["clip"], precision={"clip": fst.KeepBits(52)})


@pytest.mark.skipif(not kernel.in_use, reason="packed columns are slow without the kernel")
@pytest.mark.damages_store
def test_a_summary_says_which_columns_would_gain_from_packing(path, tmp_path, rng, monkeypatch):
    dense = rng.normal(size=(1024, 256)).astype("f4")
    mask = np.tile(np.arange(256) % 2, (1024, 1))
    data = {"relu": np.maximum(dense - 1, 0), "dense": dense, "rounded": dense, "mask": mask}
    store = fst.write(path, data, precision={"rounded": "bfloat16"})
    assert "packed" not in repr(store)
    monkeypatch.setattr("featurestore._explore.packing._LEAST_BYTES", 1 << 20)
    (note,) = (line for line in repr(store).splitlines() if "packed" in line)
    assert note.startswith("  relu is about 84% zeros") and "84% zeros" in store._repr_html_()
    packed = fst.write(tmp_path / "packed", store, compression={"relu": "packed"})
    size = packed._view.spec("relu").stored_bytes / 1024
    assert float(note.split()[-2]) == pytest.approx(size, rel=0.15) and "zeros" not in repr(packed)
    shutil.rmtree(path / "relu")
    assert "zeros" not in repr(store)


@pytest.mark.damages_store
def test_summaries_need_only_metadata(store, path):
    on_disk = sum(file.stat().st_size for file in (path / "x/c").rglob("*") if file.is_file())
    for name in ("x", "y", "name", "clip", "clip_offsets"):
        shutil.rmtree(path / name)
    store = fst.open(path)
    for text in (repr(store), " ".join(Page(store._repr_html_()).texts)):
        for fact in ("100 rows", "(100, 4, 8)", "float32", "12.5 KB", "(100, ragged, 2)", "zstd"):
            assert fact in text
        assert f"{on_disk / 1024:.1f} KB" in text
        assert "KeepBits(52)" in text and "lossless" in text
        assert "complete" in text and "incomplete" not in text
    assert "(100, 4, 8)" in repr(store["x"]) and "int64" not in store["x"]._repr_html_()


def test_a_summary_needs_no_working_folder(store, path, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert str(path) in repr(store)


def test_a_view_says_that_its_sizes_are_shares(store):
    text = repr(store.select("x").take(slice(50)))
    assert "50 rows" in text and "about 6.2 KB raw" in text and "view of 100 stored rows" in text
    assert "25.0 KB raw" in repr(fst.concat([store, store]).select("x"))
    assert "0 rows" in store.take([])._repr_html_()


def test_the_writer_and_an_unfinished_store(path):
    with fst.writer(path) as writer:
        assert "0 rows committed" in writer._repr_html_()
        assert "0 columns" in fst.open(path)._repr_html_()
        writer.append(x=np.zeros((3, 2)))
        writer.commit()
        writer.append(x=np.zeros((2, 2)))
        for text in (repr(writer), writer._repr_html_()):
            assert "3 rows committed" in text and "2 not committed" in text and "float64" in text
        assert "incomplete" in repr(fst.open(path))
    assert "closed, 5 rows committed" in repr(writer)


def test_text_appears_as_typed(tmp_path):
    attrs = {NASTY: NASTY, "bell": "\x1b[2J\a", "long": list(range(100_000))}
    store = fst.write(tmp_path / "<b>$1$.zarr", {"$a$ & 'b'": [NASTY]}, attrs=attrs)
    for html in (store._repr_html_(), store.head()._repr_html_()):
        page = Page(html)
        assert not page.tags & {"script", "b", "link", "img"}
        assert any(NASTY in text for text in page.texts) and "$a$ & 'b'" in page.texts
        assert "mathjax_ignore" in html and "http" not in html and len(html) < 10_000
    assert "<b>$1$.zarr" in "".join(Page(store._repr_html_()).texts)
    assert NASTY in repr(store) and r"\x1b[2J\x07" in repr(store)


def test_only_unsafe_characters_are_escaped(path):
    safe = "a\u00a0b\u3000می\u200cشود 👩\u200d🔬\u200f"
    store = fst.write(path, {"text": [safe, "\x1b[2J\u202eab\x85"]}, attrs={"note": safe})
    assert safe in repr(store) and safe in store._repr_html_()
    for shown in (repr(store.head()), store.head()._repr_html_()):
        assert safe in shown and r"\x1b[2J\u202eab\x85" in shown


def test_head_cuts_text_as_pandas_is_told_to(path):
    text = "word " * 200 + "end"
    store = fst.write(path, {"text": [text], "words": [["a"] * 9 + [text]]}, ragged="words")
    for width, count in ((50, 0), (None, 2)):
        with pd.option_context("display.max_colwidth", width):
            assert repr(store.head()).count(text) == count
            assert store.head()._repr_html_().count(text) == count


def test_ipython_completes_column_names(store):
    from IPython.core.completer import IPCompleter, provisionalcompleter
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    completer = IPCompleter(shell, namespace={"store": store}, use_jedi=False)
    with provisionalcompleter():
        assert [found.text for found in completer.completions("store['cl", 9)] == ["clip"]


def test_a_summary_loads_no_heavy_library(store, path):
    code = (
        "import sys, featurestore as fst; s = fst.open(sys.argv[1])"
        "\nrepr(s), s._repr_html_(), s.plot"
        "\nassert not {'pandas', 'matplotlib', 'dask', 'sklearn', 'ipywidgets'} & set(sys.modules)"
        "\nsys.modules['matplotlib'] = None"
        "\ntry: s.plot.rows('x')\nexcept fst.FeatureStoreError as error: print(error)"
    )
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, check=True)
    assert b"pip install matplotlib" in done.stdout


def test_to_pandas_and_head_hold_the_rows(store, data):
    rows = [7, 3, 3, 99, 0, 12]
    view = store.take(rows)
    for frame, count in ((view.to_pandas(), 6), (view.head(), 5), (view.head(50), 6)):
        assert list(frame.columns) == list(data) and list(frame.index) == list(range(count))
        for name, values in data.items():
            assert_same(list(frame[name]), [values[row] for row in rows[:count]])
    assert view.head(0).shape == store.take([]).to_pandas().shape == (0, 4)
    assert "(4, 8) [" in repr(view.select("x").head())
    assert type(pickle.loads(pickle.dumps(view.head()))) is type(view.head()[1:]) is pd.DataFrame


def test_to_pandas_refuses_too_much(store, tmp_path):
    with pytest.raises(MemoryError, match=r"over the limit of 4\.0 KB.*select"):
        store.to_pandas(memory="4KB")
    wide = fst.write(tmp_path / "wide.zarr", {"x": np.zeros((1, 1 << 20), "f4")})
    with pytest.raises(fst.FeatureStoreError, match=r"4\.0 TB.*half of this machine"):
        wide.take(np.zeros(1 << 20, int)).to_pandas()


@pytest.mark.parametrize("dtype", ["i2", "u8", "f2", "f8", "?", "str"])
def test_value_counts_agree_with_pandas(path, rng, dtype):
    values = rng.geometric(0.02, 5000).astype(dtype)
    if values.dtype.kind == "f":
        values[::9] = np.nan
    view = fst.write(path, {"y": values}, chunk_size=256).take(slice(100, None))
    counts = view["y"].value_counts(memory="32KB")
    expected = pd.Series(values[100:].tolist()).value_counts(dropna=False)
    pd.testing.assert_series_equal(
        counts.sort_index(), expected.sort_index(), check_names=False, check_index_type=False
    )
    assert counts.is_monotonic_decreasing and counts.index.name == "y"
    assert view.take([])["y"].value_counts().empty
