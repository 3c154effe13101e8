"""Replacing a whole folder, so that a crash leaves the old or the new.

Three folders can appear beside a store:

`.fst-new`   A replacement that is being written. It may hold days of work.
`.fst-swap`  A folder on its way in or out. It is rubbish, unless the store itself is absent.
`.fst-old`   The old store, between the two renames that stand in for an atomic exchange.
"""

import os
from dataclasses import dataclass

from featurestore._storage import files


@dataclass(frozen=True)
class Siblings:
    store: str

    @property
    def new(self) -> str:
        return f"{self.store}.fst-new"

    @property
    def swap(self) -> str:
        return f"{self.store}.fst-swap"

    @property
    def old(self) -> str:
        return f"{self.store}.fst-old"

    def interrupted(self) -> bool:
        """Whether a swap stopped between its two renames, which leaves the store in `swap`."""
        return (
            not os.path.lexists(self.store) and os.path.isdir(self.old) and os.path.isdir(self.swap)
        )

    def swap_in(self) -> None:
        """Put the finished store in `swap` in the place of the old one."""
        if not files.exchange(self.swap, self.store):
            files.rename(self.store, self.old)
        self.settle()

    def settle(self) -> None:
        """Finish an interrupted swap, and delete what a swap leaves over."""
        if self.interrupted():
            files.rename(self.swap, self.store)
        files.remove(self.old)
        files.remove(self.swap)

    def discard(self, folder: str) -> None:
        """Delete a folder, without a moment at which half of it is left under its own name."""
        if os.path.lexists(folder):
            files.rename(folder, self.swap)
            files.remove(self.swap)
