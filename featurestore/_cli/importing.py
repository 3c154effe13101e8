"""`featurestore import`."""

import inspect
import os
import re
from collections.abc import Sequence
from typing import Any

import click

import featurestore as fst
from featurestore._cli.inspecting import memory_option, printable
from featurestore._format.codecs import COMPRESSIONS
from featurestore._sources import specs
from featurestore._sources.formats import is_zarr
from featurestore._sources.paths import parquet_dataset
from featurestore._sources.records import key_column
from featurestore._storage.globbing import natural_order

_OPTIONS = {
    kind: set(list(inspect.signature(getattr(specs, kind)).parameters)[1:])
    for kind in ("files", "folders", "table")
}
_FOR_TABLES = {"files", "columns", "gather", "text", "optional", "quoting", "header", "footer"}


@click.command("import", short_help="Import files, a table or folders into a store.")
@click.argument("store")
@click.argument("sources", nargs=-1, required=True, metavar="[COLUMN=]SOURCE...")
@click.option("--key", multiple=True, metavar="[COLUMN=]KEY", help="An array to take from files.")
@click.option("--stack/--no-stack", default=None, help="A file or record is one row.")
@click.option("--label", type=click.Choice(["stem", "parent"]), help="Take y from files' names.")
@click.option("--concat", is_flag=True, default=None, help="A list in a file holds batches.")
@click.option("--counted/--no-counted", default=None, help="Whether pickles start with a count.")
@click.option(
    "--entries", type=click.Choice(["columns", "rows"]), help="What a file's named arrays are."
)
@click.option("--keep-types", is_flag=True, default=None, help="Do not make dates and bytes text.")
@click.option("--trust", is_flag=True, default=None, help="Let pickles run any code.")
@click.option("--files", multiple=True, metavar="COLUMN=NAME", help="A table's column of paths.")
@click.option("--root", metavar="DIR", help="Where those paths start. [default: by the table]")
@click.option("--columns", multiple=True, metavar="[COLUMN=]NAME", help="A table's column to keep.")
@click.option(
    "--gather",
    multiple=True,
    metavar="[COLUMN=]PATTERN",
    help="A table's columns to make one of. Repeat it for one column to give a list of names.",
)
@click.option("--text", multiple=True, metavar="NAME", help="A table's column to keep as text.")
@click.option("--optional", multiple=True, metavar="NAME", help="A table's column with gaps.")
@click.option("--separator", metavar="CHARACTER", help="A CSV file's separator.")
@click.option("--decimal", type=click.Choice([".", ","]), help="A CSV file's decimal mark.")
@click.option("--quoting/--no-quoting", default=None, help="Whether quotes enclose a CSV's cells.")
@click.option("--header/--no-header", default=None, help="Whether a CSV's first line is a header.")
@click.option("--footer/--no-footer", default=None, help="Whether a CSV's last row is a total.")
@click.option("--encoding", help="A CSV file's encoding. [default: UTF-8]")
@click.option("--pattern", metavar="GLOB", help="Which files to take from class folders.")
@click.option(
    "--mode", type=click.Choice(["x", "a", "w"]), default="x", help="Create, append or replace."
)
@click.option("--ragged", multiple=True, metavar="COLUMN", help="A column of varying length.")
@click.option(
    "--precision",
    multiple=True,
    metavar="COLUMN=VALUE",
    help="float16, bfloat16, int8, or the number of mantissa bits to keep.",
)
@click.option("--compression", type=click.Choice(COMPRESSIONS), default="auto")
@click.option("--chunk-size", show_default="64KB", metavar="SIZE")
@memory_option
@click.option("--shuffle", is_flag=True, help="Write the rows in a shuffled order.")
@click.option("--seed", type=int, help="The seed of that order.")
@click.option("--progress/--no-progress", default=True, help="Show a bar in a terminal.")
def import_command(store: str, sources: Sequence[str], **given: Any) -> None:
    """Import files, a table or a folder for each class into STORE.

    Run it again to resume an interrupted import. A finished one returns at once. Options that name
    a column can be repeated. Several sources are read in the natural order of their paths, and not
    in the order given.

    \b
    featurestore import all.zarr 'x=tensor_*.pt' 'y=target_*.pt'
    featurestore import all.zarr old.h5 --key x=images --key y=labels
    featurestore import all.zarr labels.csv --files x=path --columns y=label
    featurestore import all.zarr wide.csv --gather 'x=f*'
    featurestore import all.zarr proteins.h5 --entries rows
    featurestore import all.zarr acts/ --pattern '*.pt'
    """
    reading = {name: given.pop(name) for name in sorted(set.union(*_OPTIONS.values()))}
    reading = {name: value for name, value in reading.items() if value not in (None, ())}
    given["precision"] = {
        name: fst.KeepBits(int(value)) if value.isdecimal() else value
        for name, value in _by_column(given["precision"], "--precision", "x").items()
    }
    try:
        written = fst.write(store, _data(sources, reading), **given)
    except fst.FeatureStoreError as error:
        # Messages are worded for Python.
        named = re.findall(r"\b([a-z_]+)=(False)?", str(error))
        names = {"--" + "no-" * bool(off) + name.replace("_", "-") for name, off in named}
        known = {flag for own in import_command.params for flag in own.opts + own.secondary_opts}
        if flags := sorted(known & names):
            error.args = (f"{error} (In a shell: {', '.join(flags)}.)",)
        raise
    click.echo(printable(f"{store}: {len(written):,} rows of {', '.join(written.columns)}"))


def _by_column(items: Sequence[str], option: str, default: str | None) -> dict[str, str]:
    """Parse COLUMN=VALUE. A bare value is for the default column, or for one of its own name."""
    parts = [item.partition("=") for item in items]
    pairs = [(name, value) if sign else (default or name, name) for name, sign, value in parts]
    if len(found := dict(pairs)) < len(pairs):
        raise click.UsageError(f"{option} names a column twice.")
    return found


def _gathered(items: Sequence[str]) -> dict[str, str | list[str]]:
    """Parse COLUMN=PATTERN. Several for one column are a list of names."""
    found: dict[str, list[str]] = {}
    for item in items:
        ((name, value),) = _by_column([item], "--gather", "x").items()
        found.setdefault(name, []).append(value)
    return {name: own[0] if len(own) == 1 else own for name, own in found.items()}


def _key(text: str) -> str | int:
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]*", text) else text


def _names_a_column(source: str) -> bool:
    """Whether a source is COLUMN=SOURCE, and not a path through a folder such as `lr=0.1`."""
    top = re.split(r"[/\\]", source)[0]
    column, sign, rest = top.partition("=")
    is_path = os.path.lexists(source) or (os.path.isdir(top) and not os.path.lexists(rest))
    return bool(column and sign) and not is_path


def _data(sources: Sequence[str], options: dict[str, Any]) -> Any:
    for name, default in (("files", "x"), ("columns", None)):
        if name in options:
            options[name] = _by_column(options[name], f"--{name}", default)
    if "gather" in options:
        options["gather"] = _gathered(options["gather"])
    keys = options.pop("key", ())
    if named := list(filter(_names_a_column, sources)):
        return _columns(sources, named, keys, options)
    # A shell sorts the matches of a glob as plain text, with 10 before 2.
    first, *others = paths = sorted(sources, key=natural_order)
    folder = not others and os.path.isdir(first) and not is_zarr(first)
    if folder and ("pattern" in options or not parquet_dataset(first)):
        kind = "folders"
    elif options.keys() & _FOR_TABLES or (
        not others and not options.get("stack") and specs.is_table(first)
    ):
        kind = "table"
    else:
        kind = "files"
    if others and kind == "table":
        raise click.UsageError("Import one table at a time. Add the others with --mode a.")
    if len(keys) == 1 and "=" not in keys[0]:
        options["key"] = _key(keys[0])
    elif keys:
        pairs = [key if "=" in key else f"{key_column(_key(key))}={key}" for key in keys]
        options["key"] = {name: _key(key) for name, key in _by_column(pairs, "--key", None).items()}
    _check_options(kind, options)
    return getattr(fst, kind)(paths if kind == "files" else first, **options)


def _columns(
    sources: Sequence[str], named: Sequence[str], keys: Sequence[str], options: dict[str, Any]
) -> dict[str, Any]:
    if len(named) < len(sources):
        raise click.UsageError("Give every source a column, as in 'x=tensor_*.pt', or none.")
    _check_options("files", options)
    patterns, by_column = _by_column(named, "COLUMN=SOURCE", None), _by_column(keys, "--key", "x")
    if unknown := sorted(by_column.keys() - patterns.keys()):
        raise click.UsageError(f"--key is for column {unknown[0]!r}, which has no source.")
    return {
        name: fst.files(path, key=_key(by_column[name]) if name in by_column else None, **options)
        for name, path in patterns.items()
    }


def _check_options(kind: str, options: dict[str, Any]) -> None:
    if unfit := sorted(options.keys() - _OPTIONS[kind]):
        what = {"files": "files of arrays", "folders": "class folders", "table": "a table"}[kind]
        raise click.UsageError(f"--{unfit[0].replace('_', '-')} does not apply to {what}.")
