"""A real JupyterLab on loopback, in headless Chromium, with real clicks."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager

import nbformat
import numpy as np
import pytest
from oracles import wait_until
from playwright.sync_api import expect, sync_playwright

import featurestore as fst

NASTY = "<script>window.ran = 1</script> $a$ and $b$"
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "extensionmanager-extension/plugin": {"enabled": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
SECONDS = 120


@contextmanager
def jupyter_server(folder):
    """Serve a folder, with settings of its own that keep JupyterLab off the network."""
    home, token = folder / ".jupyter", secrets.token_hex(16)
    for plugin, values in SETTINGS.items():
        file = home / "JUPYTERLAB_SETTINGS_DIR/@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    names += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        f"--IdentityProvider.token={token}",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LabApp.expose_app_in_browser=True",
        "--LanguageServerManager.autodetect=False",
    ]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        cwd=folder,
        env=os.environ | {name: str(home / name) for name in names},
    )
    try:
        wait_until(lambda: any(home.glob("*/jpserver-*.html")), SECONDS)
        port = json.loads(next(home.glob("*/jpserver-*.json")).read_text())["port"]
        yield f"http://127.0.0.1:{port}", token
    finally:
        server.terminate()
        server.wait(SECONDS)


@contextmanager
def notebook_page(folder, cells, **page_options):
    """Open a notebook of these cells and start them all. Nothing may be fetched from elsewhere."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    code = list(map(nbformat.v4.new_code_cell, cells))
    nbformat.write(nbformat.v4.new_notebook(cells=code, metadata=kernel), folder / "explore.ipynb")
    with jupyter_server(folder) as (url, token), sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page, outside = browser.new_page(**page_options), []
        page.set_default_timeout(1000 * SECONDS)
        expect.set_options(timeout=1000 * SECONDS / 2)
        page.route(
            lambda address: not address.startswith(f"{url}/"),
            lambda route: (outside.append(route.request.url), route.abort()),
        )
        page.goto(f"{url}/lab/tree/explore.ipynb?token={token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        page.locator("#jupyterlab-splash").wait_for(state="detached")
        command(page, "notebook:run-all-cells")
        yield page
        browser.close()
    assert not outside


def command(page, name, **arguments):
    page.evaluate("([n, a]) => { jupyterapp.commands.execute(n, a) }", [name, arguments])


def brightness(locator):
    color = locator.evaluate("element => getComputedStyle(element).color")
    return float(color.partition("(")[2].partition(",")[0])


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_summary_plots_and_clicks(tmp_path):
    # An 11 x 11 grid, so that the test knows which row lies where on the canvas.
    x = np.mgrid[:11, :11].reshape(2, -1).T.astype("f4")
    columns = {"x": x, "y": [NASTY] * 120 + ["last"], "$up$": x[:, 1]}
    fst.write(tmp_path / "grid.zarr", columns, attrs={"note": NASTY})
    cells = [
        "import featurestore as fst\nstore = fst.open('grid.zarr')\nstore",
        "store.head(1)",
        "for plot in (store.plot.embedding, store.plot.distribution, store.plot.rows):\n"
        "    plot('x')\nstore.plot.balance('y');",
        "explorer = store.explore(k=4, metric='l2', reducer=lambda rows: rows)\nexplorer",
        "print('selected', explorer.selection.indices.tolist())",
        "from IPython.display import HTML\nHTML('Unguarded, $a$ becomes a formula.')",
    ]
    with notebook_page(tmp_path, cells, viewport={"width": 1400, "height": 900}) as page:
        outputs = page.locator(".jp-Cell-outputArea")
        expect(outputs.nth(4)).to_contain_text("selected []")
        summary, panel = (
            page.locator(".featurestore-summary"),
            page.locator(".featurestore-selection"),
        )
        expect(summary).to_contain_text("(121, 2)")
        widths = outputs.nth(2).locator("img").evaluate_all("all => all.map(i => i.naturalWidth)")
        assert len(widths) == 4 and min(widths) > 300

        canvas = page.locator(".featurestore-scatter")
        expect(panel).to_contain_text("Click a point")

        def at(across, up):
            return {"x": 34 + 41.6 * across, "y": 366 - 35.6 * up}

        def picture():
            return canvas.evaluate("canvas => canvas.toDataURL()")

        def expect_selection(rows):
            page.locator(".jp-Cell .cm-content").nth(4).click()
            page.keyboard.press("Control+Enter")
            expect(outputs.nth(4)).to_contain_text(f"selected {rows}")

        before = picture()
        canvas.click(position=at(3, 7))
        expect(panel).to_contain_text("Row 40 and its 4 nearest")
        expect(panel.locator("td:first-child")).to_have_text(["40", "29", "39", "41", "51"])
        assert picture() != before
        expect_selection([40, 29, 39, 41, 51])

        for shown in (summary, outputs.nth(1), panel):
            expect(shown).to_contain_text(NASTY)
        expect(page.locator(".featurestore-key")).to_contain_text(NASTY[:39])
        expect(outputs.nth(5).locator("mjx-container")).to_have_count(1)
        assert page.locator("mjx-container").count() == 1
        assert page.evaluate("window.ran") is None

        canvas.hover(position=at(0.5, 0.5))
        page.mouse.down()
        canvas.hover(position=at(2.5, 2.5))
        page.mouse.up()
        expect(panel).to_contain_text("4 plotted rows in the box")
        expect_selection([12, 13, 23, 24])

        before = picture()
        page.get_by_label("Colour").select_option(label="$up$")
        expect(page.locator(".featurestore-key strong")).to_have_text("$up$")
        assert picture() != before

        assert brightness(summary.locator("td").first) < 100
        command(page, "apputils:change-theme", theme="JupyterLab Dark")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        assert min(brightness(summary.locator("td").first), brightness(panel)) > 150
