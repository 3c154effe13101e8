"""The commands that change a store, and those for its tags."""

import json
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

import featurestore as fst
from featurestore._cli.inspecting import memory_option, printable
from featurestore._format.schema import METRICS, TEXT
from featurestore._storage.base import refuse_url
from featurestore._store import view_of
from featurestore._write.values import kind_of

_store = click.argument("store")


def _report(path: str, store: fst.Store) -> None:
    tags = f"; tags {', '.join(store.tags)}" if store.tags else ""
    click.echo(printable(f"{path}: {len(store):,} rows of {', '.join(store.columns)}{tags}"))


def _pairs(items: Sequence[str], form: str) -> dict[str, str]:
    parts = [item.partition("=") for item in items]
    pairs = {name: value for name, sign, value in parts if sign}
    if len(pairs) < len(items):
        raise click.UsageError(f"Give each as {form}, and no name twice.")
    return pairs


@click.command()
@_store
@click.argument("table")
@click.option("--on", required=True, metavar="COLUMN", help="The key column of both.")
@click.option("--insert", is_flag=True, help="Append the rows whose keys are new.")
@click.option("--text", multiple=True, metavar="NAME", help="A table's column to keep as text.")
@memory_option
def update(store: str, table: str, on: str, insert: bool, text: Sequence[str], memory: str) -> None:
    """Change rows to the values in a CSV or Parquet TABLE, by key."""
    refuse_url(store, "update")
    view = view_of(fst.open(store), "STORE")
    # A key such as 007 must not be read as a number.
    as_text = [*text, on] if view.spec(on).values.data_type == TEXT else text
    kinds = {kind_of(view.spec(name).values.data_type) for name in view.columns}
    source = fst.table(table, text=as_text, keep_types=not kinds <= {"numbers", "text"})
    _report(store, fst.update(store, source, on=on, insert=insert, memory=memory))


@click.command(short_help="Remove rows, by key or by number.")
@_store
@click.argument("rows", nargs=-1, required=True, metavar="ROW|START:STOP|KEY...")
@click.option("--on", metavar="COLUMN", help="Take keys of this column, and not row numbers.")
@memory_option
def delete(store: str, rows: Sequence[str], on: str | None, memory: str) -> None:
    """Remove the rows with these keys. Numbers are taken too, but later rows move up."""
    refuse_url(store, "delete")
    current = fst.open(store)
    try:
        if on is None:
            ranges = [[int(number) for number in row.split(":", 1)] for row in rows]
            if any(not 0 <= r[0] <= r[-1] <= len(current) for r in ranges):
                raise ValueError(f"the store has {len(current):,} rows, numbered from 0")
            chosen = np.concatenate([np.arange(*r) if r[1:] else r for r in ranges])
        else:
            keys, dtype = np.array(rows, object), current[on].dtype
            # delete reads dates itself. NumPy would cut one down to the column's unit.
            chosen = keys.astype(dtype) if dtype.kind in "iuf" else keys
    except fst.FeatureStoreError:
        raise
    except (ValueError, OverflowError) as error:
        raise click.UsageError(f"Cannot read these rows: {error}.") from None
    _report(store, fst.delete(store, chosen, on=on, memory=memory))


@click.command()
@_store
@click.argument("names", nargs=-1, required=True, metavar="OLD=NEW...")
def rename(store: str, names: Sequence[str]) -> None:
    """Rename columns."""
    _report(store, fst.rename_columns(store, _pairs(names, "OLD=NEW")))


@click.command()
@_store
@click.argument("columns", nargs=-1, required=True)
def drop(store: str, columns: Sequence[str]) -> None:
    """Delete columns."""
    _report(store, fst.drop_columns(store, columns))


@click.command(short_help="Show attributes, or store some.")
@_store
@click.argument("items", nargs=-1, metavar="[NAME=VALUE]...")
@click.option("--json", "as_json", is_flag=True, help="Read each value as JSON, and not as text.")
def attrs(store: str, items: Sequence[str], as_json: bool) -> None:
    """Store these attributes, if any are given, and print all of them as JSON."""
    given: dict[str, Any] = _pairs(items, "NAME=VALUE")
    try:
        given = {name: json.loads(value) for name, value in given.items()} if as_json else given
    except json.JSONDecodeError as error:
        raise click.UsageError(f"{error.doc!r} is not JSON: {error}.") from None
    current = fst.update_attrs(store, given) if given else fst.open(store)
    click.echo(json.dumps(current.attrs, indent=2))


@click.command(short_help="List the tags, or make one.")
@_store
@click.argument("name", required=False)
def tag(store: str, name: str | None) -> None:
    """Keep the store as it is now under NAME. With no name, list the tags, oldest first."""
    if name is not None:
        _report(store, fst.tag(store, name))
        return
    for known in fst.open(store).tags:
        click.echo(printable(known))


@click.command()
@_store
@click.argument("name")
def untag(store: str, name: str) -> None:
    """Remove a tag."""
    _report(store, fst.untag(store, name))


@click.command()
@_store
@click.argument("name")
def restore(store: str, name: str) -> None:
    """Put back a tag's rows, columns and attributes."""
    _report(store, fst.restore(store, name))


@click.command(short_help="Index a column for searching, or remove its indexes.")
@_store
@click.argument("column", default="x")
@click.option("--metric", type=click.Choice(METRICS), default="cosine", show_default=True)
@click.option("--explode", is_flag=True, help="Index a ragged column's items, and not its rows.")
@click.option("--drop", "remove", is_flag=True, help="Remove all of the column's indexes.")
@memory_option
def index(store: str, column: str, metric: str, explode: bool, remove: bool, memory: str) -> None:
    """Build the index of COLUMN, by default x, for nearest(exact=False), audit and explore."""
    if remove:
        _report(store, fst.drop_index(store, column))
    else:
        _report(
            store, fst.build_index(store, column, metric=metric, explode=explode, memory=memory)
        )


COMMANDS = (update, delete, rename, drop, attrs, tag, untag, restore, index)
