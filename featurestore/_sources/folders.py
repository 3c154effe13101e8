"""A folder for each class, with a file for each sample."""

import os
from pathlib import PurePath
from typing import Any

import numpy as np

from featurestore._sources.arrays import Arrays
from featurestore._sources.base import Source, Zipped
from featurestore._sources.file_errors import MissingFileError
from featurestore._sources.file_reader import FileReader
from featurestore._sources.files import Files
from featurestore._sources.formats import RARER_SUFFIXES, SUFFIXES, foreign
from featurestore._sources.paths import Listing, absolute, files_under, natural_order


def source(root: Any, pattern: str | None, reader: FileReader) -> Source:
    root = absolute(root)
    if not os.path.isdir(root):
        raise MissingFileError(f"{root} is not a folder. Name the one that holds the classes.")

    every = [path for path in files_under(root, hidden=False) if os.sep in path]

    def ending(suffixes: tuple[str, ...]) -> list[str]:
        return [path for path in every if path.lower().endswith(suffixes)]

    if pattern is None:
        samples = ending(SUFFIXES) or ending(RARER_SUFFIXES)
    else:
        wanted = pattern.lower().removeprefix("**/")
        samples = [path for path in every if PurePath(path.lower()).match(wanted)]
    if not samples:
        advice = (
            f"They hold images, and images {foreign.THROUGH_A_DATASET}"
            if ending(foreign.IMAGE_SUFFIXES)
            else "Each class needs a folder of its own. For files that lie in one folder, use "
            "fst.files"
        )
        raise MissingFileError(
            f"No folder in {root} has a file that matches {pattern or ', '.join(SUFFIXES)}. "
            f"{advice}."
        )
    samples.sort(key=natural_order)
    labels = {
        "y": np.array([path.partition(os.sep)[0] for path in samples], object),
        "id": np.array([path.replace(os.sep, "/") for path in samples], object),
    }
    listing = Listing.of([os.path.join(root, path) for path in samples])
    return Zipped([Files(listing, reader), Arrays(labels)])
