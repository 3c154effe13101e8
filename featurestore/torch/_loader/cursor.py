"""A place in a loader's run, and the JSON that stands for it in a checkpoint."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from featurestore._errors import ArgumentError
from featurestore._plan.plan import Order, Plan
from featurestore._plan.ranks import Layout, Slots

_VERSION = 1


@dataclass(frozen=True)
class Cursor:
    """`slots` of the epoch are being dealt by `layout`, and each rank has had `done` batches."""

    order: Order
    layout: Layout
    slots: Slots
    done: int = 0

    def under(self, layout: Layout) -> Self:
        """Return this place for another layout, which reshards the slots that are unseen."""
        if layout == self.layout:
            return self
        return type(self)(self.order, layout, self.layout.unseen(self.slots, self.done))


def order_digest(plan: Plan) -> int:
    """Return a number that changes if another release, or an object store, shuffles otherwise."""
    first = plan.window(0).output.astype("<i8").tobytes() if plan.rows else b""
    return zlib.crc32(first, zlib.crc32(plan.bounds.astype("<i8").tobytes()))


def to_state(
    cursor: Cursor, data: str, shuffle: int | None, runs: tuple[int, int] | None
) -> dict[str, Any]:
    state = {
        "version": _VERSION,
        "data": data,
        "shuffle": shuffle,
        "order": asdict(cursor.order),
        "layout": cursor.layout.to_state(),
        "slots": [list(span) for span in cursor.slots],
        "batches": cursor.done,
    }
    if runs and any(runs):
        state["runs"] = list(runs)
    return state | {"checksum": _checksum(state)}


def from_state(state: Any, data: str, location: str) -> tuple[Cursor, int | None]:
    """Return the cursor and the shuffle's digest. `data` identifies the loader's own rows."""
    try:
        body = {key: value for key, value in state.items() if key != "checksum"}
        intact = isinstance(state, Mapping) and state["checksum"] == _checksum(body)
    except (AttributeError, KeyError, TypeError):
        intact = False
    if not intact or state["version"] != _VERSION:
        raise ArgumentError(
            f"{location}: this is not a state from loader.state_dict(), or it has been changed, or "
            f"it is from a newer release: {state!r:.80}"
        )
    if state["data"] != data:
        raise ArgumentError(
            f"{location}: this state is from a loader over other data: another store, split or "
            "choice of columns, balance or weights, other draw or crop, or a store that has grown "
            "since. Open the same data, or start an epoch afresh with loader.set_epoch."
        )
    slots = tuple((start, stop) for start, stop in state["slots"])
    order, layout = Order(**state["order"]), Layout.from_state(state["layout"])
    return Cursor(order, layout, slots, state["batches"]), state["shuffle"]


def _checksum(body: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
