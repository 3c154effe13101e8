"""What a store, a column or a writer holds, as text or HTML, from its metadata."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

from featurestore._base.arguments import format_size
from featurestore._explore.markup import counted, printable, render
from featurestore._explore.packing import packing_advice
from featurestore._format.schema import index_keys
from featurestore._format.snapshot import Snapshot
from featurestore._plan.items import ItemSnapshot
from featurestore._plan.view import View
from featurestore._read.in_place import InPlace
from featurestore._read.tags import held_bytes

_HEADER = ("column", "shape", "dtype", "raw", "stored", "ratio", "codec", "precision")
_NUMERIC = ("raw", "stored", "ratio")
_MOST_COLUMNS = 60
_MOST_ATTRS = 30
_MOST_TAGS = 20
# What a column's provenance may say after its model.
_STEPS = {"layer": "layer", "forward": "through", "pool": "pool", "autocast": "autocast"}


@dataclass(frozen=True)
class Summary:
    kind: str
    name: str
    facts: tuple[str, ...]
    warning: str
    columns: tuple[tuple[str, ...], ...]
    notes: tuple[str, ...]
    attrs: tuple[tuple[str, str], ...]

    @property
    def header(self) -> tuple[str, ...]:
        return _HEADER[: len(self.columns[0])] if self.columns else _HEADER

    def text(self) -> str:
        lines = [self.warning] if self.warning else []
        table = [self.header, *self.columns] if self.columns else []
        widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
        for row in table:
            cells = (
                cell.rjust(width) if heading in _NUMERIC else cell.ljust(width)
                for heading, cell, width in zip(_HEADER, row, widths, strict=False)
            )
            lines.append("  ".join(cells).rstrip())
        lines += [*self.notes, *(f"{key}: {value}" for key, value in self.attrs)]
        return "\n  ".join([f"<{self.kind} {self.name}: {', '.join(self.facts)}>", *lines])

    def html(self) -> str:
        return render("summary.html", header=self.header, numeric=_NUMERIC, **asdict(self))


def store_summary(view: View) -> Summary:
    summary = _summary(view)
    first, *others = view.snapshots
    if not others and not isinstance(first, ItemSnapshot):
        advice = filter(
            None, (packing_advice(first, name) for name in view.columns[:_MOST_COLUMNS])
        )
        summary = replace(summary, notes=(*summary.notes, *advice))
    if indexes := [] if others else _indexes(view):
        summary = replace(summary, notes=(*summary.notes, f"Indexes: {', '.join(indexes)}."))
    each, together = ({}, 0) if others else held_bytes(first.storage)
    if not each:
        return summary
    shown = [f"{printable(name)} ({format_size(size)})" for name, size in each.items()]
    shown[:-_MOST_TAGS] = ["…"] * (len(shown) > _MOST_TAGS)
    note = f"Tags: {', '.join(shown)}. Beyond the store, they hold {format_size(together)} on disk."
    return replace(summary, notes=(*summary.notes, note))


def _indexes(view: View) -> list[str]:
    """Name the indexes that a view of one store would use. An object store lists none."""
    snapshot, descriptions = view.snapshots[0], []
    for name in view.columns[:_MOST_COLUMNS]:
        arrays = snapshot.by_name[name].arrays
        for array in arrays:
            kind = "" if array is arrays[-1] else "items, "
            for metric, key in index_keys(array.name).items():
                with suppress(OSError):
                    size = format_size(os.path.getsize(f"{snapshot.location}/{key}"))
                    descriptions.append(f"{printable(name)} ({kind}{metric}, {size})")
    return descriptions


def _summary(view: View) -> Summary:
    sizes = [_sizes(view, name) for name in view.columns]
    raw, stored = sum(size[0] for size in sizes), sum(size[1] for size in sizes)
    total, complete = int(view.bounds[-1]), view.complete
    about = "" if len(view) == total else "about "
    notes = [note for name in view.columns[:_MOST_COLUMNS] for note in _provenance(view, name)]
    if len(view.columns) > _MOST_COLUMNS:
        notes.append(f"… and {counted(len(view.columns) - _MOST_COLUMNS, 'more column')}.")
    if about:
        notes.append(f"A view of {counted(total, 'stored row')}. Sizes are its share of theirs.")
    if is_in_place := _is_in_place(view):
        notes.append(
            "Read-only, with no checksums. fst.write(path, store) makes a compressed store."
        )
    attrs = view.snapshots[0].attrs
    shown = [(printable(key), _value(value)) for key, value in islice(attrs.items(), _MOST_ATTRS)]
    if len(attrs) > _MOST_ATTRS:
        shown.append(("…", f"{len(attrs) - _MOST_ATTRS:,} more in store.attrs"))
    return Summary(
        kind="Store",
        name=_short(view.location),
        facts=(
            counted(len(view), "row"),
            counted(len(view.columns), "column"),
            f"{about}{format_size(raw)} raw",
            "in place" if is_in_place else f"{about}{format_size(stored)} stored",
            "complete" if complete else "incomplete",
        ),
        warning=""
        if complete
        else "Its writer is still open or was interrupted: more rows may come.",
        columns=tuple(_cells(view, name) for name in view.columns[:_MOST_COLUMNS]),
        notes=tuple(notes),
        attrs=tuple(shown),
    )


def _is_in_place(view: View) -> bool:
    return all(isinstance(snapshot.storage, InPlace) for snapshot in view.snapshots)


def column_summary(view: View) -> Summary:
    whole = _summary(view)
    return replace(
        whole,
        kind="Column",
        name=f"{printable(view.columns[0])} of {whole.name}",
        facts=(whole.facts[0], whole.facts[-1]),
        attrs=(),
    )


def writer_summary(committed: Snapshot, location: str, rows: int, *, closed: bool) -> Summary:
    """Summarise a writer that has `rows` rows, of which those in `committed` are durable."""
    whole = _summary(View.of(committed))
    facts = ["closed" if closed else "open", f"{counted(committed.rows, 'row')} committed"]
    if rows > committed.rows:
        facts.append(f"{rows - committed.rows:,} not committed")
    return replace(
        whole, kind="Writer", name=_short(location), facts=(*facts, *whole.facts[2:]), warning=""
    )


def _short(location: str) -> str:
    """Drop the working folder from a path, as people share notebooks."""
    with suppress(FileNotFoundError):  # The working folder has been deleted.
        location = location.removeprefix(os.path.join(os.getcwd(), ""))
    return printable(location, 1000)


def _value(value: Any) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _provenance(view: View, name: str) -> list[str]:
    """Return a line for each model that made rows of a column."""
    lines = []
    for record in (snapshot.provenance(name) or {} for snapshot in view.snapshots):
        if "model" in record:
            checkpoint = f" ({record['checkpoint']})" if "checkpoint" in record else ""
            steps = "".join(f", {_STEPS[key]} {record[key]}" for key in _STEPS if key in record)
            lines.append(printable(f"{name}: {record['model']}{checkpoint}{steps}", 300))
    return list(dict.fromkeys(lines))


def _sizes(view: View, name: str) -> tuple[int, int]:
    """Return a column's raw and stored bytes, in proportion to the rows that the view has."""
    specs = [snapshot.by_name[name] for snapshot in view.snapshots]
    total = max(int(view.bounds[-1]), 1)
    return (
        sum(spec.raw_bytes for spec in specs) * len(view) // total,
        sum(spec.stored_bytes for spec in specs) * len(view) // total,
    )


def _cells(view: View, name: str) -> tuple[str, ...]:
    specs = [snapshot.by_name[name] for snapshot in view.snapshots]
    raw, stored = _sizes(view, name)
    shape = str((len(view), *specs[0].row_shape)).replace("None", "ragged")
    cells = printable(name), shape, specs[0].values.data_type, format_size(raw)
    if _is_in_place(view):
        return cells
    return (
        *cells,
        format_size(stored),
        # The stored size of a tiny column is mostly its shard's index.
        f"{raw / stored:.1f}x" if 0 < stored < 1.05 * raw else "",
        ", ".join(dict.fromkeys(str(spec.values.codec) for spec in specs)),
        ", ".join(dict.fromkeys(str(spec.precision or "lossless") for spec in specs)),
    )
