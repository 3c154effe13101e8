"""The summary, plots and widget in a real JupyterLab, offline, under a real pointer."""

import io
import shutil

import ipywidgets
import numpy as np
import pytest
from browser import command, notebook_page
from PIL import Image
from playwright.sync_api import expect

import featurestore as fst

NASTY = "<script>window.ran = 1</script> $a$ and $b$"
# The rows are a square grid, so the test knows which lies where. They are more than a projection
# is fitted to, and more than the widget's state holds.
SIDE = 151

pytestmark = [
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium"),
    pytest.mark.skipif(
        ipywidgets.__version__[0] == "7", reason="JupyterLab 4 shows no such widget"
    ),
]


def brightness(locator):
    color = locator.evaluate("element => getComputedStyle(element).color")
    return float(color.partition("(")[2].partition(",")[0])


def row(across, up):
    return across * SIDE + up


class Map:
    """The map, and where the test expects it to have put each place of the grid."""

    def __init__(self, page):
        self.page, self.area = page, page.locator(".featurestore-scatter")

    def fit(self):
        self.area.scroll_into_view_if_needed()
        box = self.area.bounding_box()
        self.origin = np.array([14, box["height"] - 14])
        self.step = np.array([box["width"] - 28, 28 - box["height"]]) / (SIDE - 1)

    def at(self, place):
        return self.origin + self.step * place

    def hover(self, place):
        self.area.hover(position=dict(zip("xy", self.at(place).tolist(), strict=True)))

    def click(self, place):
        self.drag(place)

    def drag(self, first, *others):
        self.hover(first)
        self.page.mouse.down()
        for place in others:
            self.hover(place)
        self.page.mouse.up()

    def warm_places(self):
        """Wait until every row is drawn, and return the places that are orange or red."""
        expect(self.area).to_have_attribute("data-drawn", str(SIDE**2))
        image = np.asarray(Image.open(io.BytesIO(self.area.screenshot())).convert("RGB"), int)
        found = np.argwhere(image[..., 0] - image[..., 2] > 100)[:, ::-1]
        return (found + 0.5 - self.origin) / self.step


def test_summary_plots_and_the_map(tmp_path):
    x = np.mgrid[:SIDE, :SIDE].reshape(2, -1).T.astype("f4")
    y = np.where(x[:, 0] < 100, NASTY, "right")
    doubt = np.arange(len(x)) == row(40, 110)
    columns = {"x": x, "y": y, "doubt": doubt / 2, "$up$": x[:, 1].astype(int)}
    fst.write(tmp_path / "grid.zarr", columns, attrs={"note": NASTY})
    cells = [
        "import featurestore as fst\nstore = fst.open('grid.zarr')\nstore",
        "store.head(1)",
        "for plot in (store.plot.embedding, store.plot.distribution, store.plot.rows):\n"
        "    plot('x')\nstore.plot.balance('y');",
        "explorer = store.explore(sample=None, k=4, metric='l2', reducer=lambda x: x)\nexplorer",
        "print('selected', explorer.selection.indices.tolist())",
        "from IPython.display import HTML\nHTML('Unguarded, $a$ becomes a formula.')",
    ]
    with notebook_page(tmp_path, cells, viewport={"width": 1500, "height": 1000}) as page:
        outputs = page.locator(".jp-Cell-outputArea")
        expect(outputs.nth(4)).to_contain_text("selected []")
        summary, panel, key, card = (
            page.locator(f".featurestore-{name}")
            for name in ("summary", "selection", "key", "card")
        )
        expect(summary).to_contain_text(f"({SIDE**2}, 2)")
        widths = outputs.nth(2).locator("img").evaluate_all("all => all.map(i => i.naturalWidth)")
        assert len(widths) == 4 and min(widths) > 300
        expect(panel).to_contain_text("Click a point")

        def press(name):
            outputs.nth(3).get_by_role("button", name=name).click()

        def expect_selection(rows):
            page.locator(".jp-Cell .cm-content").nth(4).click()
            page.keyboard.press("Control+Enter")
            expect(outputs.nth(4)).to_contain_text(f"selected {rows}")

        grid = Map(page)
        grid.fit()
        across = grid.warm_places()[:, 0]
        assert 99 < across.min() < 101 and 149 < across.max() < 151
        expect(grid.area).to_have_attribute("data-painter", "webgl")

        # A click, and the card under the pointer.
        grid.click((30, 70))
        near = [row(30, 70), row(29, 70), row(30, 69), row(30, 71), row(31, 70)]
        expect(panel).to_contain_text(f"Row {near[0]} and its 4 nearest")
        expect(panel.locator("td:first-child")).to_have_text(list(map(str, near)))
        grid.hover((60, 20))
        expect(card).to_contain_text(f"Row {row(60, 20)}")
        for shown in (summary, outputs.nth(1), panel, card):
            expect(shown).to_contain_text(NASTY)
        expect(key).to_contain_text(NASTY[:30])
        expect(outputs.nth(5).locator("mjx-container")).to_have_count(1)
        assert page.locator("mjx-container").count() == 1
        assert page.evaluate("window.ran") is None
        expect_selection(near)

        # Two turns of the wheel zoom four times about the pointer, and a drag pans.
        grid.hover((100, 50))
        page.wait_for_timeout(500)
        for _ in range(2):
            page.mouse.wheel(0, -300)
        grid.origin, grid.step = grid.at((100, 50)) - 4 * grid.step * (100, 50), 4 * grid.step
        assert abs(grid.warm_places()[:, 0].min() - 100) < 0.5
        grid.drag((100, 50), (95, 55))
        grid.origin += grid.step * (-5, 5)
        assert abs(grid.warm_places()[:, 0].min() - 100) < 0.5
        grid.click((104, 47))
        expect(panel).to_contain_text(f"Row {row(104, 47)} and")

        page.keyboard.down("Shift")
        grid.drag((98.5, 48.5), (102, 48.5), (98.5, 52))
        page.keyboard.up("Shift")
        expect(panel).to_contain_text("6 plotted rows in the lasso")
        right = [row(100, 49), row(100, 50), row(101, 49)]
        expect_selection([row(99, 49), row(99, 50), row(99, 51), *right])

        # The legend filters what is drawn, lassoed and clicked.
        press("right")
        expect(key).to_contain_text("shown")
        expect(panel).to_contain_text("6 plotted rows in the lasso")
        page.keyboard.down("Shift")
        grid.drag((98.5, 48.5), (102, 48.5), (98.5, 52))
        page.keyboard.up("Shift")
        expect(panel).to_contain_text("3 plotted rows in the lasso with y right")
        grid.click((96, 45))
        expect(panel).to_contain_text(f"Row {row(100, 45)} and")
        press("Show all")
        expect(key).not_to_contain_text("shown")
        press("Box")
        grid.drag((95.5, 45.5), (97.5, 47.5))
        expect(panel).to_contain_text("4 plotted rows in the box")
        press("Clear")
        press("Fit")

        page.get_by_label("Colour").select_option(label="$up$")
        expect(key.locator("strong")).to_have_text("$up$")
        key.get_by_label("Find a class").click()
        page.keyboard.type("149")
        expect(key.locator("bdi")).to_have_text(["149"])
        press("149")
        expect(key).to_contain_text(f"{SIDE} shown")

        # The one high score shows over its neighbours, with WebGL and then without.
        page.get_by_label("Colour").select_option(label="doubt")
        expect(key.locator("strong")).to_have_text("doubt")
        grid.fit()
        for painter in ("webgl", "pixels"):
            expect(grid.area).to_have_attribute("data-painter", painter)
            red = grid.warm_places()
            assert len(red) >= 9 and np.abs(red - (40, 110)).max() < 2
            grid.area.locator("canvas").evaluate(
                "c => c.getContext('webgl2')?.getExtension('WEBGL_lose_context').loseContext()"
            )
        slider = key.locator(".scale")
        slider.drag_to(slider, source_position={"x": 5, "y": 6})
        press("Select them")
        expect(panel.locator("td:first-child")).to_have_text([str(row(40, 110))])

        wide = grid.area.bounding_box()["width"]
        page.set_viewport_size({"width": 2200, "height": 1000})
        page.wait_for_function(
            f"document.querySelector('.featurestore-scatter canvas').width > {wide + 200}"
        )
        assert brightness(summary.locator("td").first) < 100
        command(page, "apputils:change-theme", theme="JupyterLab Dark")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        assert min(brightness(summary.locator("td").first), brightness(panel)) > 150


def test_labels_are_corrected_twice_in_one_widget(tmp_path):
    x = np.mgrid[:20, :20].reshape(2, -1).T.astype("f4")
    truth = np.where(x[:, 0] < 10, "left", "right")
    y, doubt = truth.copy(), np.zeros(400)
    y[[30, 350, 45, 390]] = "right", "left", "right", "left"
    doubt[[30, 350, 45, 390]] = 0.91, 0.95, 0.6, 0.7
    fst.write(tmp_path / "grid.zarr", {"x": x, "y": y, "doubt": doubt})
    cells = [
        "import featurestore as fst, numpy as np\n"
        "explorer = fst.open('grid.zarr').explore(color='doubt', k=2)\nexplorer",
        "rows = explorer.selection\nif len(rows):\n"
        "    y = np.where(rows['y'][:] == 'left', 'right', 'left')\n"
        "    fst.update('grid.zarr', {'y': y}, rows=rows)\nprint('changed', explorer.positions)",
        "if len(rows):\n    fst.delete('grid.zarr', rows.take([0]))",
    ]
    with notebook_page(tmp_path, cells, viewport={"width": 1500, "height": 1100}) as page:
        outputs = page.locator(".jp-Cell-outputArea")
        panel, key = page.locator(".featurestore-selection"), page.locator(".featurestore-key")
        numbers, labels = (panel.locator(f"td:nth-child({n})") for n in (1, 3))
        expect(outputs.nth(1)).to_contain_text("changed []")

        def run(cell):
            page.locator(".jp-Cell .cm-content").nth(cell).click()
            page.keyboard.press("Control+Enter")

        for limit, text, shown, rows in (
            ("from", "0.9", 2, [350, 30]),
            ("to", "0.8", 2, [390, 45]),
        ):
            if limit == "to":
                key.get_by_label("from").fill("0.5")
                page.keyboard.press("Enter")
                expect(key).to_contain_text("4 shown")
            key.get_by_label(limit, exact=True).fill(text)
            page.keyboard.press("Enter")
            expect(key).to_contain_text(f"{shown} shown")
            key.get_by_role("button", name="Select them").click()
            expect(numbers).to_have_text(list(map(str, rows)))
            expect(labels).to_have_text(["left", "right"])
            panel.get_by_role("button", name=str(rows[0])).click()
            expect(panel).to_contain_text(f"Row {rows[0]} and its 2 nearest")
            panel.get_by_role("button", name="Back to 2 rows").click()
            expect(numbers).to_have_text(list(map(str, rows)))
            run(1)
            expect(labels).to_have_text(["right", "left"])
            expect(key).to_contain_text("2 shown")
        assert fst.open(tmp_path / "grid.zarr")["y"][:].tolist() == truth.tolist()

        run(2)
        expect(numbers).to_have_text(["45"])
        expect(key).to_contain_text("1 shown")

        waiting = page.get_by_text("Waiting for the kernel")
        expect(waiting).to_be_hidden()
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        key.get_by_role("button", name="Show all").click()
        expect(waiting).to_be_visible()
