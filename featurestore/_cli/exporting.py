"""`featurestore export`."""

import click

from featurestore import _api
from featurestore._cli.inspecting import memory_option, printable, tag_option


@click.command("export", short_help="Write a store to a .parquet or .npy file.")
@click.argument("store")
@click.argument("file")
@click.option("--columns", multiple=True, metavar="NAME", help="A column to write. [default: all]")
@tag_option
@memory_option
def export_command(
    store: str, file: str, columns: tuple[str, ...], tag: str | None, memory: str
) -> None:
    """Write STORE, or the stores that a quoted glob matches, to FILE.

    FILE ends in .parquet, or in .npy for one column. It appears whole or not at all, and replaces
    a file of that name.
    """
    found = _api.open(store, tag=tag)
    (found.select(columns) if columns else found).export(file, memory=memory)
    click.echo(printable(f"{file}: wrote {len(found):,} rows."))
