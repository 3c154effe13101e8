"""AnnData's conventions, which are the same in HDF5 and in Zarr."""

from typing import Any

from featurestore._base.optional import require
from featurestore._sources.file_errors import FileProblemError
from featurestore._sources.formats import netcdf
from featurestore._sources.formats.lazy import Entries, Held, Lazy
from featurestore._sources.formats.sparse import Sparse
from featurestore._write.values import as_array


def decoded(node: Any, group: Entries) -> Entries | Lazy:
    """Return the column that a group of h5py or zarr encodes, or else its entries."""
    kind = str(node.attrs.get("encoding-type"))
    if kind in ("csr_matrix", "csc_matrix"):
        # anndata would hand unchecked indices to SciPy, and a damaged one crashes it.
        return Sparse(kind[:3], node.attrs["shape"], dict(group))
    if kind != "categorical" and not kind.startswith("nullable-"):
        return group
    # Opening the arrays checks them, so that none is a pickle or lies in a missing file.
    dict(group)
    values = require("anndata.io", f"Decoding {node.name!r}").read_elem(node)
    if values.isna().any():
        raise FileProblemError(
            f"has gaps in {node.name!r}. Fill them in, or leave it out with key="
        )
    return Held(as_array(values.tolist()))


def with_genes(name: str, entry: Any, parent: Entries) -> Any:
    """The index of `var` names the features of `X`."""
    if name == "X" and isinstance(entry, Lazy) and entry.axes is dict and "var" in parent:
        entry.axes = lambda: _axes(parent["var"])
    return entry


def _axes(var: Any) -> dict[str, Any]:
    if (index := var.attributes().get("_index")) is None:
        return {}
    return netcdf.labelled_axes(("obs", "var"), {"var": var[index].load()})
