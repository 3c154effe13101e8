import io
import tracemalloc
import warnings

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.text import Text
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

import featurestore as fst

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture(autouse=True)
def figures():
    matplotlib.use("agg")
    yield
    plt.close("all")


def drawn_texts(ax):
    """Render the figure, and return its texts. A text read as a formula would fail to render."""
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.figure.findobj(Text) if text.get_visible()]


def points(ax):
    return np.asarray(ax.collections[0].get_offsets())


@pytest.mark.parametrize(("dtype", "offset"), [("f2", 0), ("f4", 1e4), ("f8", 1e9)])
def test_the_embedding_is_pca(path, rng, dtype, offset):
    x = (rng.normal(size=(300, 3, 4)) * np.arange(12).reshape(3, 4) ** 2 + offset).astype(dtype)
    given = plt.subplots()[1]
    ax = fst.write(path, {"x": x}).plot.embedding("x", color=np.arange(300.0), ax=given)
    pca = PCA(2, svd_solver="full")
    expected = pca.fit_transform(x.reshape(300, 12).astype("f8"))
    rows = np.asarray(ax.collections[0].get_array(), int)
    np.testing.assert_allclose(np.abs(points(ax)), np.abs(expected[rows]), atol=0.01)
    assert ax is given and "sample" not in ax.get_title()
    assert f"{pca.explained_variance_ratio_[0]:.1%}" in ax.get_xlabel()


def test_the_sample_spans_the_view_and_says_so(path):
    x = np.arange(40_000.0).reshape(-1, 2)
    view = fst.write(path, {"x": x, "y": x[:, 0]}).filter(np.arange(20_000) % 2 == 1)
    ax = view.plot.embedding("x", color="y", sample=500, reducer=lambda rows: rows)
    first = points(ax)[:, 0]
    assert "sample of 500 of 10,000 rows" in ax.get_title()
    assert (first % 4 == 2).all() and np.histogram(first, 10, (0, 40_000))[0].min() > 25
    np.testing.assert_array_equal(ax.collections[0].get_array(), first)
    for ax in (view.plot.distribution("x", sample=9), view.plot.rows("x", sample=9)):
        assert "sample of 9 of 10,000 rows" in ax.get_title()


def test_the_sample_shrinks_to_the_budget(path, rng):
    store = fst.concat([fst.write(path, {"x": rng.random((64, 8192), "f4")})] * 50)
    store.take([0, 1]).plot.embedding("x")
    for plot in (store.plot.embedding, store.plot.distribution):
        ax = plt.subplots()[1]
        tracemalloc.start()
        plot("x", memory="16MB", ax=ax)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 16 << 20 and "sample of 25" in ax.get_title()


def test_another_reducer(path, rng):
    store = fst.write(path, {"x": rng.normal(size=(30, 5))})
    ax = store.plot.embedding("x", reducer=TSNE(perplexity=5, max_iter=250, method="exact"))
    assert points(ax).shape == (30, 2) and ax.get_xlabel() == "TSNE 1"


def test_a_fitted_reducer_stays_as_it_is(path, rng):
    x = rng.normal(size=(300, 5))
    pca = PCA(2).fit(x)
    expected = pca.transform(x)
    fst.write(path, {"x": x}).plot.embedding("x", reducer=pca, sample=20)
    np.testing.assert_array_equal(pca.transform(x), expected)


@pytest.mark.parametrize("classes", [2, 20, 1000])
def test_keys_fit_the_figure_and_show_labels_as_typed(path, rng, classes):
    labels = [rf"_$\bad{{{i % classes:03}$<script>" for i in range(2000)]
    store = fst.write(path, {"$x^$": rng.normal(size=(2000, 4, 4)), "$y_$": labels})
    plot = store.plot
    for ax in (
        plot.embedding("$x^$", color="$y_$"),
        plot.balance("$y_$"),
        plot.rows("$x^$", label="$y_$", indices=[0, 1]),
        plot.rows("$x^$", label="$y_$", indices=[0, 1], images=False),
    ):
        texts = drawn_texts(ax)
        assert labels[0] in texts and any("$y_$" in text for text in texts) and len(texts) < 150
        assert ax.get_xlabel() and ax.get_ylabel()
        box, size = ax.figure.get_tightbbox(), ax.figure.get_size_inches()
        assert min(box.min) >= -0.01 and (box.max <= size + 0.01).all()
    assert "$x^$" in drawn_texts(plot.distribution("$x^$"))


def test_the_legend_matches_the_points(path):
    y = np.arange(60) % 12
    store = fst.write(path, {"x": np.c_[y, y], "y": y * 5})
    ax = store.plot.embedding("x", color="y", reducer=lambda rows: rows)
    ax.figure.canvas.draw()
    legend = ax.get_legend()
    pairs = zip(legend.get_texts(), legend.legend_handles, strict=True)
    key = {int(text.get_text()): tuple(handle.get_color()[:3]) for text, handle in pairs}
    assert len(set(key.values())) == 12
    for (value, _), color in zip(points(ax), ax.collections[0].get_facecolors(), strict=True):
        assert tuple(color[:3]) == key[5 * value]
    assert store.plot.embedding("x", color="y", categorical=False).get_legend() is None


def class_colors(ax):
    """Return each class's colour, where the first coordinate is the class."""
    ax.figure.canvas.draw()
    return dict(zip(points(ax)[:, 0], map(tuple, ax.collections[0].get_facecolors()), strict=True))


@pytest.mark.parametrize("classes", [6, 300, 3000])
@pytest.mark.parametrize("kind", [int, str])
def test_a_class_has_one_colour_in_every_view(path, classes, kind, monkeypatch):
    monkeypatch.setattr("featurestore._explore.plots.colors._MOST_CLASSES", 1000)
    y = np.arange(6000) % classes
    store = fst.write(path, {"x": np.c_[y, y], "y": y.astype(kind)})
    options = {"color": "y", "reducer": lambda rows: rows}
    expected = class_colors(store.plot.embedding(sample=6000, **options))
    few = store.filter(np.isin(y, [2, 4, 5]))
    for view, sample in ((few, 5000), (store, 4), (store.take(slice(3, 5)), 9)):
        found = class_colors(view.plot.embedding(sample=sample, **options))
        assert found.items() <= expected.items()
    assert len({expected[label] for label in range(6)}) == 6
    if classes < 1000:
        options["color"] = few["y"][:]
        assert class_colors(few.plot.embedding(**options)).items() <= expected.items()


def test_classes_are_counted_in_the_view_not_the_sample(path, rng):
    store = fst.write(path, {"x": rng.random((2000, 3)), "y": np.arange(2000) % 1000})
    for view, color, count in ((store, "y", "1,000"), (store.take(slice(70)), np.arange(70), "70")):
        title = view.plot.embedding(color=color, sample=10).get_legend().get_title()
        assert f"({count} classes)" in title.get_text()


def test_high_values_and_flags_are_drawn_last(path):
    x = np.arange(200.0)
    when = np.datetime64("2024-01-01") + np.arange(200).astype("m8[D]")
    store = fst.write(path, {"x": np.c_[x, x], "leak": np.where(x == 7, 0, -1), "when": when})
    for color, last in ((-x, 0), ("leak", 7), ("when", 199)):
        ax = store.plot.embedding(color=color, reducer=lambda rows: rows)
        assert points(ax)[-1, 0] == last
    assert "2024-01-01" in drawn_texts(ax)


@pytest.mark.parametrize(("labels", "expected"), [(["猫\U0010fffd", "狗"], 1), (["ⓐ", "ⓑ"], 0)])
def test_missing_glyphs_find_a_font_or_warn_once(path, labels, expected):
    # No font has the first pair's private character. One of matplotlib's own has the second pair.
    store = fst.write(path, {"x": np.eye(4), "y": labels * 2, labels[0]: np.arange(4.0)})
    for draw in (
        lambda: store.plot.embedding(color="y"),
        lambda: store.plot.embedding(color=labels[0]),
        store.plot.balance,
        lambda: store.plot.rows(label="y"),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ax = draw()
            ax.figure.savefig(io.BytesIO(), format="png")
            assert labels[0] in drawn_texts(ax)
        assert ["No font" in str(warning.message) for warning in caught] == [True] * expected


def test_histograms_and_balance_count_right(path, rng):
    x, y = rng.normal(size=(900, 3)).astype("f2"), rng.integers(0, 4, 900)
    x[0, 1] = np.nan
    store = fst.write(path, {"x": x, "y": y})
    ax = store.plot.distribution("x", feature=1, bins=12)
    heights = [bar.get_height() for bar in ax.patches]
    assert heights == np.histogram(x[1:, 1].astype("f8"), 12)[0].tolist()
    assert "1 value not finite" in ax.get_title()
    for ax in (store.plot.balance("y"), store.plot.distribution("y", sample=50)):
        assert [bar.get_height() for bar in ax.patches] == np.bincount(y).tolist()


def test_rows_show_their_values(path, rng):
    x, photos = rng.normal(size=(9, 2048)), rng.integers(0, 256, (9, 3, 8, 10), np.uint8)
    clips = [rng.normal(size=(i, 3)) for i in range(9)]
    plot = fst.write(path, {"x": x, "photo": photos, "clip": clips}, ragged=["clip"]).plot

    def cells(name):
        return plot.rows(name, indices=[7, 2]).images[0].get_array()

    np.testing.assert_allclose(cells("x"), x[[7, 2]].reshape(2, 1024, 2).mean(2))
    np.testing.assert_array_equal(cells("clip"), np.concatenate([clips[7], clips[2]]))
    np.testing.assert_array_equal(cells("photo")[-8:, :10, :3], photos[7].transpose(1, 2, 0))


def test_rows_take_a_name_for_each_index(path, rng):
    plot = fst.write(path, {"x": rng.random((20, 8, 8))}).plot
    names = [f"Pullover → T-shirt {i}" for i in range(12)]
    ax = plot.rows(indices=range(12), label=names)
    assert set(names) <= set(drawn_texts(ax))
    boxes = [text.get_window_extent() for text in ax.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 12
    for options in ({"indices": [0, 1]}, {"sample": 12}):
        with pytest.raises(fst.FeatureStoreError, match="a name for each of indices"):
            plot.rows(label=names, **options)


@pytest.mark.parametrize("rows", [[1], [0, 1, 2, 3]])
def test_awkward_columns_are_drawn(path, rows):
    columns = {
        "constant": np.full((4, 5), 1e30, "f4"),
        "scalar": [np.nan, 1.5, 2.5, np.inf],
        "flag": np.eye(4, dtype=bool),
        "dark": np.zeros((4, 4, 4, 1), "f2"),
        "wave": [np.arange(n) for n in (0, 3000, 2, 5)],
    }
    plot = fst.write(path, columns, ragged=["wave"]).take(rows).plot
    for name in columns:
        axes = plt.subplots(1, 3)[1]
        plot.embedding(name, color="scalar", ax=axes[0])
        plot.distribution(name, ax=axes[1])
        plot.rows(name, ax=axes[2])
        assert np.isfinite(points(axes[0])).all()
        assert sum(name in text for text in drawn_texts(axes[0])) >= 3


def test_bad_arguments_leave_no_figure(path):
    store = fst.write(path, {"x": np.ones((5, 3)), "nan": [np.nan] * 5, "name": list("abcde")})
    plot = store.plot
    for call, message in (
        (lambda: plot.embedding("X"), "Did you mean 'x'"),
        (lambda: plot.embedding("name"), "real numbers"),
        (lambda: plot.embedding("nan"), "NaN or infinity"),
        (lambda: plot.embedding("x", color="x"), "one value in each row"),
        (lambda: plot.embedding("x", color=[1, 2]), "each of the 5 rows"),
        (lambda: plot.embedding("x", color="name", categorical=False), "only be categorical"),
        (lambda: plot.embedding("x", reducer="tsne"), "fit_transform"),
        (lambda: plot.embedding("x", reducer=lambda rows: rows[:, :1]), "two components"),
        (lambda: plot.distribution("x", feature=3), "features 0 to 2"),
        (lambda: plot.rows("x", images=True), "an image is"),
        (lambda: plot.rows("x", indices=[0] * 2000), "1 to 1,024 rows"),
        (lambda: plot.balance("name", ax=[]), "one matplotlib Axes"),
        (lambda: store.take([]).plot.rows("x"), "needs rows"),
    ):
        with pytest.raises(fst.FeatureStoreError, match=message):
            call()
    assert not plt.get_fignums()
