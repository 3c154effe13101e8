"""Sparse matrices, as SciPy, AnnData and MATLAB save them. Rows come out dense."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from featurestore._base.caching import cached_property
from featurestore._sources.file_errors import damaged
from featurestore._sources.formats.lazy import Lazy
from featurestore._sources.formats.limits import check_expansion

_NPZ_ARRAYS = {"data", "format", "shape", "_is_array"}
_NPZ_INDICES = ({"indices", "indptr"}, {"row", "col"}, {"coords"}, {"offsets"})


def is_npz(arrays: Mapping[str, Any]) -> bool:
    return len(arrays) <= 6 and "format" in arrays and set(arrays) - _NPZ_ARRAYS in _NPZ_INDICES


def from_npz(arrays: Mapping[str, Lazy]) -> Lazy:
    kind = arrays["format"].load().astype(str).item()
    return Sparse(kind, arrays["shape"].load().tolist(), arrays)


class Sparse(Lazy):
    """`arrays` has SciPy's names. CSR is streamed, and the others are held whole, but sparse."""

    def __init__(self, kind: str, shape: Sequence[int], arrays: Mapping[str, Lazy]) -> None:
        self._kind, self._arrays, self.shape = kind, arrays, tuple(map(int, shape))
        if kind not in ("csr", "csc", "bsr", "coo", "dia") or min(self.shape, default=-1) < 0:
            raise damaged("a sparse matrix has an impossible layout")
        stored = sum(array.shape[0] * array.row_bytes for array in arrays.values() if array.shape)
        check_expansion(8 * self.shape[0], stored, "rows that hold only zeros")
        # A dense row, and as many values with their indices.
        self.itemsize = 2 * arrays["data"].itemsize + 8
        if kind == "csr" and len(shape) == 2 and arrays["indptr"].shape != (self.shape[0] + 1,):
            raise damaged("a sparse matrix has the wrong number of rows")

    def read(self, start: int, stop: int) -> Any:
        if self._kind != "csr" or len(self.shape) != 2:
            return self._whole[start:stop].toarray().reshape(stop - start, *self.shape[1:])
        from scipy import sparse

        bounds = self._arrays["indptr"].read(start, stop + 1).astype(np.int64)
        first, last = int(bounds[0]), int(bounds[-1])
        if first < 0 or (np.diff(bounds) < 0).any() or last > self._arrays["data"].shape[0]:
            raise damaged("the rows of a sparse matrix do not fit its values")
        data, indices = (self._arrays[name].read(first, last) for name in ("data", "indices"))
        rows = sparse.csr_array((data, indices, bounds - first), (stop - start, self.shape[1]))
        # SciPy's loops trust the indices.
        rows.check_format(full_check=True)
        return rows.toarray()

    @cached_property
    def _whole(self) -> Any:
        from scipy import sparse

        held = {name: array.load() for name, array in self._arrays.items()}
        if self._kind == "coo":
            indices = [tuple(held["coords"]) if "coords" in held else (held["row"], held["col"])]
        else:
            indices = [held[name] for name in ("offsets", "indices", "indptr") if name in held]
        matrix = getattr(sparse, f"{self._kind}_array")((held["data"], *indices), shape=self.shape)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        return sparse.csr_array(matrix.reshape(self.shape[0], int(np.prod(self.shape[1:]))))
