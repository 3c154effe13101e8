"""Long, wide and unsafe labels in plots, tables and the widget."""

import base64
import io
import itertools
import pickle
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import featurestore as fst
from featurestore._explore.plots.labels import drawn_width, shortened

plt.switch_backend("agg")
PREFIX = "Electronics > Computers & Accessories > Portable > "
LONG = [PREFIX + name for name in ("Laptops", "Laptop bags", "Tablets")]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def labelled(path, rng):
    return lambda names: fst.write(path, {"x": rng.random((24, 8, 8)), "y": names * 8})


@given(
    st.lists(st.lists(st.sampled_from([PREFIX, "a", "漢字", "W" * 30, "\n", "\\n"])), max_size=9)
)
def test_unequal_labels_stay_unequal_and_fit(parts):
    names = list(map("".join, parts))
    for most in (10, 40):
        labels = shortened(names, most)
        assert len(set(labels)) == len(set(names)) == len(set(zip(names, labels, strict=True)))
        assert max(map(drawn_width, labels), default=0) < most + 2


def test_every_plot_and_the_legend_keep_what_tells_labels_apart(labelled):
    store = labelled(LONG)
    drawn = [
        store.plot.embedding(color="y").get_legend().get_texts(),
        store.plot.balance().get_xticklabels(),
        store.plot.rows(label="y").texts,
        store.plot.rows(indices=[0, 1, 2], label="y", images=False).get_yticklabels(),
    ]
    found = [[text.get_text() for text in texts] for texts in drawn]
    for labels in (*found, re.findall("<bdi>(.*?)</bdi>", store.explore()._key.value)):
        assert {label.rpartition("…")[2] for label in labels} == {
            "Laptops",
            "Laptop bags",
            "Tablets",
        }


@pytest.mark.filterwarnings("ignore:No font that matplotlib knows", "ignore:Glyph")
@pytest.mark.parametrize("length", [13, 60])
@pytest.mark.parametrize("character", "漢W")
def test_wide_characters_neither_overprint_nor_squeeze_the_plot(labelled, character, length):
    store = labelled([character * length + end for end in "123"])
    grid, scatter = store.plot.rows(label="y"), store.plot.embedding(color="y")
    for ax in (grid, scatter):
        ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in grid.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert scatter.get_window_extent().width > 0.4 * scatter.figure.bbox.width


def test_tables_show_labels_as_typed(labelled):
    names = ["costs $5 and $10", "\x1b[2Jgone", "plain"]
    store = labelled(names)
    counts, stats = store["y"].value_counts(), store["x"].describe(by="y")
    assert counts.to_dict() == dict.fromkeys(names, 8) and stats.loc[names[0]].shape == (64, 6)
    for table in (stats, stats.head(), counts.to_frame(), store.audit(y="y")):
        assert "mathjax_ignore" in table._repr_html_() and "\x1b" not in table._repr_html_()
        assert type(pickle.loads(pickle.dumps(table))) is pd.DataFrame
    assert r"\x1b[2J" in repr(counts) and "\x1b" not in repr(counts) + repr(stats["mean"])
    assert type(store.take([2])["y"].value_counts()) is pd.Series


def test_the_widget_shows_bytes_as_the_text_or_picture_that_they_are(path):
    ramp = np.arange(0, 60000, 100, "u2").reshape(20, 30)
    Image.fromarray(ramp).save(deep := io.BytesIO(), "png")
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (30, 20)).save(turned := io.BytesIO(), "jpeg", exif=exif)
    text = "A café, and far more than thirty-two characters"
    files = {"deep": deep.getvalue(), "turned": turned.getvalue(), "note": text.encode()}
    store = fst.write(path, {"x": np.eye(2)} | {name: [file] * 2 for name, file in files.items()})
    explorer = store.explore(k=0)
    explorer.pick(0)
    found = re.findall(r'class="picture".*?base64,(.*?)"', explorer._table.value)
    grey, upright = (Image.open(io.BytesIO(base64.b64decode(each))) for each in found)
    assert abs(np.asarray(grey)[..., 0] - ramp / ramp.max() * 255).max() < 1
    assert upright.size == (20, 30)
    assert text in explorer._table.value and text in store.head()._brief()["note"][0]
