"""`featurestore export` and `featurestore copy`."""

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


@click.command("copy", short_help="Copy, upload or download a store as it is.")
@click.argument("source")
@click.argument("destination")
@tag_option
@memory_option
def copy_command(source: str, destination: str, tag: str | None, memory: str) -> None:
    """Copy the store at SOURCE to DESTINATION, with its tags and indexes.

    Each is a path or a URL, whose credentials come from the environment. The copy appears whole or
    not at all. If it is interrupted, run it again to continue.
    """
    store = _api.copy(source, destination, tag=tag, memory=memory)
    click.echo(printable(f"{destination}: a copy of {source}, with {len(store):,} rows."))
