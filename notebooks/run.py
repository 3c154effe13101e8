"""Run notebooks in a real kernel, and save them with their outputs.

    python notebooks/run.py [NOTEBOOK ...]

With no names it runs all in this folder. It leaves out progress bars, and widgets, which need a
kernel. It also shrinks the pictures.
"""

import argparse
import base64
import io
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

WIDGET = "application/vnd.jupyter.widget-view+json"


def smaller(png):
    buffer = io.BytesIO()
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    image.quantize(dither=Image.Dither.NONE).save(buffer, "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def tidied(outputs):
    for output in outputs:
        data = output.get("data", {})
        data.pop(WIDGET, None)
        if "featurestore-progress" in data.get("text/html", ""):
            continue
        if "image/png" in data:
            data["image/png"] = smaller(data["image/png"])
        yield output


def run(path):
    notebook = nbformat.read(path, 4)
    options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
    NotebookClient(notebook, timeout=3600, **options).execute(cwd=path.parent)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(tidied(cell.outputs))
    nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path)
    for path in parser.parse_args().notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        print(f"Running {path.name}", flush=True)
        run(path)
