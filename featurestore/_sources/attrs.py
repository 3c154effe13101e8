"""A source's attributes, beside those of the store that its rows go to."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from featurestore._base.arguments import listing
from featurestore._errors import warn
from featurestore._format.meanings import check_meanings
from featurestore._format.snapshot import Snapshot


def adopted(store: Snapshot, offered: Mapping[str, Any], *, all_rows: bool) -> Snapshot:
    """Return the store with the attributes that it lacks, if they hold for `all_rows`.

    A warning names the others. The rows are right without them, unless they say what values mean.
    """
    check_meanings(store.attrs, offered, f"{store.location} and the new rows")
    attrs = dict(offered) | store.attrs if all_rows else store.attrs
    if lost := [name for name, value in offered.items() if (name, value) not in attrs.items()]:
        name = lost[0]
        ours = f"{attrs[name]!r:.80}" if name in attrs else "not set"
        warn(
            f"{store.location} keeps its own attrs, so {listing(lost, 6)} of the new data will not "
            f"be stored: {name!r} is {offered[name]!r:.80} there, and {ours} in the store. Check "
            "that the two belong together. fst.update_attrs changes the store's."
        )
    return replace(store, attrs=attrs)
