"""Users' text, made fit to show: in a terminal, on a plot or in HTML."""

import functools
import re
from importlib import resources
from typing import Any

# Control codes, line separators, what reorders the text after it, and what UTF-8 or XML cannot
# hold. Spaces of every kind and the joiners of Persian and emoji are ordinary text.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escaped(value: object, keep: str = "") -> str:
    """Return a value's whole text, with unsafe characters spelled out, except those in `keep`."""
    return _UNSAFE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], str(value))


def printable(value: object, most: int = 200) -> str:
    """Return a value as one safe line of at most `most` characters."""
    shown = escaped(str(value)[: most + 1])
    return shown if len(shown) <= most else f"{shown[: most - 1]}…"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def sample_note(count: int, total: int) -> str:
    """Say whether a figure comes from a sample."""
    return counted(total, "row") if count >= total else f"sample of {count:,} of {total:,} rows"


def asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")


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
