"""The widget's table of selected rows, and the card of the row under the pointer."""

import base64
import io
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageOps

from featurestore._base.rows import Array, Indices, Ragged
from featurestore._compute import matrices
from featurestore._explore.frames import as_text, preview
from featurestore._explore.markup import escaped, printable, render
from featurestore._explore.plots import pictures
from featurestore._explore.plots.colors import SCORES, Source
from featurestore._plan.view import View
from featurestore._read.rows import read, read_row

PAGE_ROWS = 25
_MOST_COLUMNS = 100
# Rows of at most this many numbers are written out.
_FEW_VALUES = 8
_MOST_CHARACTERS = 100_000
_CARD_COLUMNS = 5
_STRIP_CELLS = 96
_PICTURE_SIDE = 112


@dataclass(frozen=True)
class _Cell:
    text: str = ""
    # A PNG in base64.
    picture: str = ""
    # "strip" or "picture" for those; for text, "prose" if it may wrap.
    kind: str = ""
    # The row that a click on the cell picks.
    link: int | None = None


class Bar(NamedTuple):
    """What stands above the table. `back` counts the rows that a button leads back to."""

    message: str
    advice: str
    clearable: bool
    back: int


class Page(NamedTuple):
    """Some of `total` selected rows. `has_pick` says that the very first was clicked on."""

    number: int
    total: int
    row_numbers: Indices
    positions: Indices
    distances: Array | None
    has_pick: bool


def message(text: str, advice: str = "", clearable: bool = False, back: int = 0) -> str:
    return render("selection.html", bar=Bar(text, advice, clearable, back), rows=None)


def table(view: View, name: str, sources: Mapping[str, Source], page: Page, bar: Bar) -> str:
    """Show a page of rows: their pictures, `sources`, other text, and a strip of `name`."""
    shown, start = page.positions, page.number * PAGE_ROWS
    columns = [("row", [_Cell(str(number), link=number) for number in page.row_numbers.tolist()])]
    if page.distances is not None:
        columns.append(("distance", [_Cell(f"{distance:.4g}") for distance in page.distances]))
    images = _image_columns(view)
    others = {n: Source(n) for n in view.columns if n not in images and _is_legible(view, n)}
    listed = dict(
        list({**{n: Source(n) for n in images}, **sources, **others}.items())[:_MOST_COLUMNS]
    )
    columns += [(printable(title), _cells(view, source, shown)) for title, source in listed.items()]
    if name not in listed:
        columns.append((printable(name), _strips(view, name, shown)))
    return render(
        "selection.html",
        bar=bar,
        header=[title for title, _ in columns],
        rows=list(zip(*(cells for _, cells in columns), strict=True)),
        picked=page.has_pick and page.number == 0,
        page=page.number,
        span=(start + 1, start + len(shown), page.total),
        omitted=[
            printable(title, 40)
            for title in dict.fromkeys([*view.columns, *sources])
            if title not in listed and title != name
        ],
    )


def card(view: View, sources: Mapping[str, Source], position: Indices, number: int) -> str:
    """Show one row briefly: by its first picture, and the first few of `sources`."""
    listed = [(name, Source(name)) for name in _image_columns(view)[:1]]
    listed += list(sources.items())[:_CARD_COLUMNS]
    cells = [(printable(t, 40), _cells(view, source, position)[0]) for t, source in listed]
    return render("card.html", number=number, cells=cells)


def _image_columns(view: View) -> list[str]:
    return [name for name in view.columns if pictures.holds_images(view.spec(name))]


def _is_legible(view: View, name: str) -> bool:
    spec = view.spec(name)
    return spec.values.is_text or (not spec.is_ragged and spec.values.row_items <= _FEW_VALUES)


def _cells(view: View, source: Source, positions: Indices) -> list[_Cell]:
    name, values = source.name, source.values
    if values is not None:
        rows: Any = values[positions]
    elif pictures.holds_images(spec := view.spec(name)):
        arrays = (read_row(view.select([name]), position)[name] for position in positions.tolist())
        stack = np.stack([pictures.as_image(array, spec, _PICTURE_SIDE) for array in arrays])
        return [_picture(Image.fromarray(image), "picture") for image in pictures.to_rgb(stack)]
    else:
        rows = read(view.select([name]), positions)[name]
        rows = rows.tolist() if isinstance(rows, Ragged) else rows
    if source.is_flag(view) and np.ndim(rows[0]) == 0:
        # A leak is a row of another store, and a stored column may count the rows of another view.
        local = name == "duplicate_of" and values is not None
        return [
            _Cell(str(v), link=v if local else None) if v >= 0 else _Cell() for v in rows.tolist()
        ]
    if name in SCORES and values is not None and values.dtype.kind == "f":
        return [_Cell(f"{round(value, 5):.6g}") for value in rows.tolist()]
    return list(map(_cell, rows))


def _cell(value: Any) -> _Cell:
    if isinstance(value, bytes):
        with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return _picture(_thumbnail(value), "picture")
        if (decoded := as_text(value)) is None:
            return _Cell(preview(value))
        value = decoded
    # NumPy gives a float the fewest digits that tell it from every other of its type.
    text = " ".join(str(preview(item)) for item in value.flat) if np.ndim(value) else str(value)
    shown = escaped(text[:_MOST_CHARACTERS], keep="\t\r\n")
    if len(text) > _MOST_CHARACTERS:
        shown += f"… ({len(text) - _MOST_CHARACTERS:,} more characters, which `selection` has)"
    return _Cell(shown, kind="prose" if len(shown) > 32 or "\n" in shown else "")


def _thumbnail(file: bytes) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(file), formats=["JPEG", "PNG", "WEBP", "GIF"])
    if image.mode.startswith("I"):
        # Pillow would cut 16 bits off at 255.
        step = max(max(image.size) // (2 * _PICTURE_SIDE), 1)
        image = Image.fromarray(pictures.to_rgb(np.asarray(image)[None, ::step, ::step])[0])
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    return ImageOps.exif_transpose(image).convert("RGBA")


def _strips(view: View, name: str, positions: Indices) -> list[_Cell]:
    step = -(-view.spec(name).values.row_items // _STRIP_CELLS)
    rows = (matrices.row_matrix(view, name, position) for position in positions.tolist())
    strips = np.stack([pictures.narrowed(row, step, 1) for row in rows])
    images = colormaps["viridis"](pictures.to_rgb(strips)[..., 0], bytes=True)
    return [_picture(Image.fromarray(image), "strip") for image in images]


def _picture(image: Image.Image, kind: str) -> _Cell:
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return _Cell(picture=base64.b64encode(buffer.getvalue()).decode(), kind=kind)
