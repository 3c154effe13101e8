"""A real JupyterLab on loopback, in headless Chromium. The widget's benchmark uses it too."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager

import nbformat
from oracles import wait_until
from playwright.sync_api import expect, sync_playwright

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--enable-unsafe-swiftshader",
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
        page, outside, sockets = browser.new_page(**page_options), [], []
        page.set_default_timeout(1000 * SECONDS)
        expect.set_options(timeout=1000 * SECONDS / 2)
        page.route(
            lambda address: not address.startswith(f"{url}/"),
            lambda route: (outside.append(route.request.url), route.abort()),
        )
        page.on("websocket", lambda socket: sockets.append(socket.url))
        page.goto(f"{url}/lab/tree/explore.ipynb?token={token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        page.locator("#jupyterlab-splash").wait_for(state="detached")
        command(page, "notebook:run-all-cells")
        yield page
        browser.close()
    assert not outside
    assert all(address.startswith(url.replace("http", "ws", 1)) for address in sockets)


def command(page, name, **arguments):
    page.evaluate("([n, a]) => { jupyterapp.commands.execute(n, a) }", [name, arguments])
