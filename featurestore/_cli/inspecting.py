"""`featurestore info` and `featurestore verify`."""

import json
from collections.abc import Callable
from typing import Any

import click

from featurestore import _api
from featurestore._base.arguments import DEFAULT_MEMORY
from featurestore._errors import CorruptStoreError, FeatureStoreError
from featurestore._explore.markup import escaped
from featurestore._format.precision import precision_to_json
from featurestore._read.in_place import InPlace
from featurestore._store import Store, view_of

DAMAGED, FAILED = 1, 2

_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
memory_option = click.option("--memory", default=DEFAULT_MEMORY, show_default=True, metavar="SIZE")
tag_option = click.option("--tag", metavar="NAME", help="Take the store as it was at this tag.")


def printable(text: str) -> str:
    """Escape what a terminal would act on or could not encode. Paths and names are users' text."""
    return escaped(text, keep="\n")


def _print_json(path: str, report: Callable[[], dict[str, Any]]) -> None:
    """Print a report, or the error in its place, so that a script always gets JSON."""
    try:
        found, code = report(), 0
    except FeatureStoreError as error:
        found, code = {"ok": False, "error": str(error)}, FAILED
        if isinstance(error, CorruptStoreError):
            found["damage"], code = [damage._asdict() for damage in error.damage], DAMAGED
    click.echo(json.dumps({"path": path, "ok": True, **found}, indent=2))
    click.get_current_context().exit(code)


def _facts(store: Store) -> dict[str, Any]:
    view = view_of(store, "store")
    columns = {
        spec.name: {
            "shape": store[spec.name].shape,
            "dtype": spec.values.data_type,
            "ragged": spec.is_ragged,
            "codec": str(spec.values.codec),
            "precision": precision_to_json(spec.precision),
            "chunk_rows": spec.values.chunk_rows,
            "raw_bytes": sum(part.by_name[spec.name].raw_bytes for part in view.snapshots),
            "stored_bytes": sum(part.by_name[spec.name].stored_bytes for part in view.snapshots),
        }
        for spec in map(view.spec, view.columns)
    }
    return {
        "format_version": max(snapshot.version for snapshot in view.snapshots),
        "rows": len(store),
        "complete": store.complete,
        "columns": columns,
        "attrs": store.attrs,
        "tags": store.tags,
    }


@click.command()
@click.argument("path")
@_json_option
@tag_option
def info(path: str, as_json: bool, tag: str | None) -> None:
    """Show the rows, columns and sizes of a store, or of files. Only its metadata is read."""
    if as_json:
        _print_json(path, lambda: _facts(_api.open(path, tag=tag)))
    else:
        click.echo(repr(_api.open(path, tag=tag)))


@click.command()
@click.argument("path")
@_json_option
@tag_option
def verify(path: str, as_json: bool, tag: str | None) -> None:
    """Read and check every chunk, and list the damaged rows.

    The exit code is 0 if all committed rows are intact, 1 if the store is damaged, and 2 if it
    could not be checked.
    """

    def check() -> dict[str, Any]:
        store = _api.open(path, tag=tag)
        store.verify()
        if isinstance(view_of(store, "store").snapshots[0].storage, InPlace):
            click.echo("These are plain files, so only their own checksums were checked.", err=True)
        return {"rows": len(store), "complete": store.complete, "damage": []}

    if as_json:
        _print_json(path, check)
        return
    found = check()
    note = "" if found["complete"] else " Its last writer did not close it."
    click.echo(printable(f"{path}: all {found['rows']:,} rows are intact.{note}"))
