"""The HTML beside the widget's scatter plot: its key, and the table of selected rows."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.image import imsave

from featurestore._base.rows import Array, Indices
from featurestore._explore import pictures
from featurestore._explore.colors import Coloring
from featurestore._explore.embedding import Embedding
from featurestore._explore.markup import printable, render
from featurestore._plan.view import View
from featurestore._read.rows import read_row
from featurestore._search import features

_MOST_LABELS = 6
_MOST_IMAGES = 2
_STRIP_CELLS = 96
_HEIGHT = 34


def hex_colors(rgba: Array) -> list[str]:
    return [f"#{bytes(color).hex()}" for color in (rgba[:, :3] * 255).round().astype(np.uint8)]


def key(embedding: Embedding, colors: Coloring | None) -> str:
    """Say what the plot shows, and what its colours mean."""
    values: dict[str, Any] = {"swatches": None, "gradient": None}
    if colors is not None:
        values["name"] = colors.title
        names = list((colors.ticks or {}).values())
        if colors.has_legend:
            values["swatches"] = zip(hex_colors(colors.rgba(range(len(names)))), names, strict=True)
        else:
            values["gradient"] = hex_colors(colors.rgba(np.linspace(colors.low, colors.high, 16)))
            numbers = [f"{value:.4g}" for value in np.linspace(colors.low, colors.high, 3)]
            values["ends"] = names[:: len(names) // 2] if names else numbers
    return render("key.html", title=embedding.title, note=embedding.note, **values)


def message(text: str) -> str:
    return render("selection.html", message=text, rows=None)


def table(view: View, name: str, positions: Indices, distances: Array | None, text: str) -> str:
    """Show rows by their labels, their pictures, and a strip of the column `name`."""
    labels = [n for n in view.columns if features.is_label(view.spec(n))][:_MOST_LABELS]
    drawn = [n for n in view.columns if pictures.holds_images(view.spec(n))][:_MOST_IMAGES]
    drawn += [] if name in drawn + labels else [name]
    cells = [positions.tolist()]
    if distances is not None:
        cells.append([f"{distance:.3g}" for distance in distances])
    for label in labels:
        values = features.labels_at(view, label, positions, "a table")
        cells.append(
            [f"{v:.4g}" if isinstance(v, float) else printable(v, 60) for v in values.tolist()]
        )
    images = zip(*(_pictures(view, n, positions) for n in drawn), strict=True)
    return render(
        "selection.html",
        message=text,
        header=["row", *["distance"] * (distances is not None), *map(printable, labels + drawn)],
        rows=[(row, next(images, ())) for row in zip(*cells, strict=True)],
        picked=distances is not None,
    )


def _pictures(view: View, name: str, positions: Indices) -> list[tuple[str, int]]:
    """Return each row as a PNG in base64, with the width to show it at."""
    spec, column = view.spec(name), view.select([name])
    if pictures.holds_images(spec):
        rows = (read_row(column, position)[name] for position in positions.tolist())
        images = pictures.to_rgb(np.stack([pictures.as_image(row, spec, 96) for row in rows]))
        width = round(_HEIGHT * images.shape[2] / images.shape[1])
    else:
        step = -(-spec.values.row_items // _STRIP_CELLS)
        rows = (features.row_matrix(view, name, position) for position in positions.tolist())
        strips = np.stack([pictures.narrowed(row, step, 1) for row in rows])
        images = colormaps["viridis"](pictures.to_rgb(strips)[..., 0], bytes=True)
        width = 2 * _STRIP_CELLS
    return [(_png(image), width) for image in images]


def _png(image: Array) -> str:
    buffer = io.BytesIO()
    imsave(buffer, image, format="png")
    return base64.b64encode(buffer.getvalue()).decode()
