"""Users' text, made fit to show: in a terminal, on a plot or in HTML."""

import functools
from typing import Any


def printable(value: object, most: int = 200) -> str:
    """Return a value as one line of at most `most` characters, with control codes spelled out."""
    text = str(value)
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: most + 1])
    return shown if len(shown) <= most else f"{shown[: most - 1]}…"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def sample_note(count: int, total: int) -> str:
    """Say whether a figure comes from a sample."""
    return counted(total, "row") if count >= total else f"sample of {count:,} of {total:,} rows"


def render(template: str, **values: Any) -> str:
    """Fill one of the HTML templates in `assets`. Every value is escaped."""
    return str(_templates().get_template(template).render(values))


@functools.cache
def _templates() -> Any:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("featurestore._explore", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
