"""HDF5, through h5py. netCDF 4 and AnnData are conventions within it."""

import contextlib
import functools
import math
import os
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np

from featurestore._base.optional import require
from featurestore._sources.file_errors import FileProblemError
from featurestore._sources.formats import anndata, limits, netcdf
from featurestore._sources.formats.lazy import Chunked, Entries, Lazy

_FRAME = "pandas.DataFrame"


def records(path: str, trust: bool) -> Generator[Any, None, None]:
    with opened(path) as file:
        marked = any(name in file.attrs for name in ("_NCProperties", "_nc3_strict", "Conventions"))
        yield _Group(file["/"], (), is_netcdf=marked or path.lower().endswith((".nc", ".nc4")))


def opened(path: str) -> Any:
    h5py = require("h5py", "Importing HDF5, netCDF 4 or MATLAB 7.3")
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if "unable to lock" in str(error).lower() or "already open" in str(error):
            raise FileProblemError(
                "is open for writing, or its file system has no locks. Close it first, or set "
                "HDF5_USE_FILE_LOCKING=FALSE"
            ) from None
        raise


class _Group(Entries):
    def __init__(self, group: Any, above: tuple["_Group", ...], *, is_netcdf: bool) -> None:
        limits.check_nesting(len(above))
        # A DataFrame's arrays make no sense as columns, though `key=` may pick one.
        names = [_FRAME] * ("pandas_type" in group.attrs) + _names(group)
        if is_netcdf:
            names = [name for name in names if not _is_axis(group.get(name))]
        super().__init__(names, self._entry, functools.cache(lambda: _attributes(group)))
        self._group, self._above, self._is_netcdf = group, above, is_netcdf

    def _entry(self, name: str) -> Any:
        import h5py

        if name == _FRAME:
            raise FileProblemError(
                f"has a DataFrame at {self._group.name!r}, in a layout of pandas' own. Pass "
                "pandas.read_hdf(path) to fst.write"
            )
        # Not through h5py's Group, which takes longer to open a small dataset than to read it.
        try:
            handle = h5py.h5o.open(self._group.id, name.encode())
        except KeyError:
            _check_linked_file(self._group, name)
            raise FileProblemError(f"has a broken link, {name!r}. Restore it") from None
        if isinstance(handle, h5py.h5d.DatasetID):
            entry: Any = self._array(h5py.Dataset(handle, readonly=True))
        elif isinstance(handle, h5py.h5g.GroupID):
            node, above = h5py.Group(handle), (*self._above, self)
            if any(node == group._group for group in above):
                return None
            entry = anndata.decoded(node, _Group(node, above, is_netcdf=self._is_netcdf))
        else:
            return None
        return anndata.with_genes(name, entry, self)

    def _array(self, dataset: Any) -> Lazy | None:
        if dataset.shape is None:
            return None
        check_readable(dataset, whole=not self._is_netcdf)
        if not self._is_netcdf:
            return Chunked(dataset, functools.partial(self._attributes_of, dataset))
        variable = netcdf.variable(dataset.name, dataset, _attributes(dataset))
        variable.axes = functools.partial(_axes, dataset)
        return variable

    def _attributes_of(self, dataset: Any) -> Mapping[str, Any]:
        """Return a dataset's attributes, over those of the groups between it and the root."""
        groups = (*self._above, self)[1:]
        return {k: v for group in groups for k, v in group.attributes().items()} | _attributes(
            dataset
        )


def lies_in(dataset: Any, path: str) -> bool:
    """Whether all of a dataset's values are in this file."""
    return not (dataset.is_virtual or dataset.external) and dataset.file.filename == path


def raw_offset(dataset: Any) -> int | None:
    """Return where a dataset's values start, if they lie end to end just as NumPy has them."""
    from h5py import h5d, h5t

    is_contiguous = dataset.id.get_create_plist().get_layout() == h5d.CONTIGUOUS
    is_native = dataset.id.get_type() == h5t.py_create(dataset.dtype, logical=True)
    is_raw = is_contiguous and is_native and dataset.id.get_storage_size()
    return int(dataset.id.get_offset()) if is_raw else None


def _names(group: Any) -> list[str]:
    """h5py's own iterator starts from the first link for each next one."""
    from h5py import h5

    names: list[bytes] = []
    is_tracked = group.id.get_create_plist().get_link_creation_order()
    group.id.links.iterate(
        names.append, idx_type=h5.INDEX_CRT_ORDER if is_tracked else h5.INDEX_NAME
    )
    try:
        return [name.decode() for name in names]
    except UnicodeDecodeError as error:
        raise FileProblemError(
            f"has a name that is not UTF-8, {error.object!r:.80}. Rename it"
        ) from None


def _has_unwritten_values(dataset: Any) -> bool:
    if not dataset.size or dataset.external:
        return False
    if dataset.is_virtual:
        mapped = (source.vspace.get_select_npoints() for source in dataset.virtual_sources())
        # A mapping with no end has no number of values.
        return None not in dataset.maxshape and bool(sum(mapped) < dataset.size)
    if dataset.chunks is None:
        return not dataset.id.get_storage_size()
    grid = (-(-size // own) for size, own in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(dataset.id.get_num_chunks() < math.prod(grid))


def _attributes(node: Any) -> dict[str, Any]:
    from h5py import h5a

    attributes: dict[str, Any] = {}
    for name in netcdf.described(dict.fromkeys(node.attrs)) if h5a.get_num_attrs(node.id) else ():
        try:
            attributes[name] = node.attrs[name]
        except (OSError, TypeError) as error:
            # h5py has no type for it. No store can keep this either, so it is reported as dropped.
            attributes[name] = error
    return attributes


def _is_axis(node: Any) -> bool:
    """Whether a dataset of netCDF only stands for an axis, or labels one that is not the rows'."""
    if not getattr(node, "is_scale", False):
        return False
    return _is_bare(node) or any(use[1] for use in node.attrs.get("REFERENCE_LIST", ()))


def _is_bare(scale: Any) -> bool:
    return "not a netCDF variable" in str(scale.attrs.get("NAME"))


def _axes(dataset: Any) -> Mapping[str, Any]:
    scales = {axis[0].name.rpartition("/")[2]: axis[0] for axis in dataset.dims if len(axis)}
    labels = {name: scale for name, scale in scales.items() if not _is_bare(scale)}
    return netcdf.labelled_axes(list(scales), labels)


def check_readable(dataset: Any, *, whole: bool = False) -> None:
    """Refuse a dataset that HDF5 would read as zeros with no error, or could not decode.

    With `whole`, every value must have been written. netCDF and MATLAB leave some out on purpose.
    """
    import h5py

    layout, size = dataset.id.get_create_plist(), dataset.dtype.itemsize
    for code, _, _, name in map(layout.get_filter, range(layout.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise FileProblemError(
                f"has {dataset.name!r} compressed with filter {code} ({name.decode():.40}), which "
                "h5py lacks. Install hdf5plugin, and import it first"
            )
    if layout.get_layout() == h5py.h5d.VIRTUAL:
        for own in _with_sources(dataset, set()):
            _check_external_files(own)
    elif layout.get_external_count():
        _check_external_files(dataset)
    elif (total := limits.array_bytes(dataset.shape, size)) > limits.FREE_BYTES:
        stored = dataset.id.get_storage_size()
        if dataset.chunks:
            stored = dataset.id.get_num_chunks() * math.prod(dataset.chunks) * size
        limits.check_expansion(total, stored, f"values of {dataset.name!r} that were never written")
    if whole and any(map(_has_unwritten_values, _with_sources(dataset, set(), whole=True))):
        raise FileProblemError(
            f"has room for values of {dataset.name!r} that were never written, so the job that "
            "saved it may not have ended. If the fill value is meant there, pass the dataset "
            f"itself, as in fst.write(..., {{'x': h5py.File(path)[{dataset.name!r}]}})"
        )


def _check_external_files(dataset: Any) -> None:
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    left = dataset.size * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external or ():
        path, needed = os.path.join(prefix, name), min(size, left)
        left -= needed
        if needed and not os.path.exists(path):
            raise FileProblemError(
                f"keeps {dataset.name!r} in {name}, which is missing. HDF5 looks for it from the "
                "working directory, or from HDF5_EXTFILE_PREFIX"
            )
        if needed and (found := os.path.getsize(path)) < offset + needed:
            raise FileProblemError(
                f"keeps {dataset.name!r} in {name}, which is cut short: it has {found:,} bytes of "
                f"{offset + needed:,}. Copy or save it again"
            )


def _with_sources(
    dataset: Any, seen: set[tuple[str, str]], *, whole: bool = False
) -> Iterator[Any]:
    """Yield a dataset and, if it is virtual, each one that it takes values from, once.

    With `whole`, those of which it takes only a part are left out.
    """
    yield dataset
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        # A name with % is a pattern, which stands for as many sources as there are.
        if "%" not in source.file_name + source.dset_name:
            with _opened_source(dataset, source) as found:
                key = os.path.realpath(found.file.filename), found.name
                is_part = (
                    None in dataset.maxshape or source.vspace.get_select_npoints() < found.size
                )
                if key not in seen and not (whole and is_part):
                    seen.add(key)
                    yield from _with_sources(found, seen, whole=whole)


@contextlib.contextmanager
def _opened_source(dataset: Any, source: Any) -> Iterator[Any]:
    import h5py

    taken = f"takes {dataset.name!r} from {source.dset_name!r} in {source.file_name}, which is"
    with contextlib.ExitStack() as stack:
        file = dataset.file
        if source.file_name != ".":
            path = _beside(dataset, source.file_name)
            file = path and stack.enter_context(opened(path))
        found = file.get(source.dset_name) if file else None
        if not isinstance(found, h5py.Dataset) or (shape := found.shape) is None:
            raise FileProblemError(f"{taken} missing or cannot be read. Restore it")
        # A mapping with no end follows its source's length.
        if None in dataset.maxshape:
            short = False
        elif source.src_space.get_select_type() == h5py.h5s.SEL_ALL:
            short = math.prod(shape) < source.vspace.get_select_npoints()
        else:
            short = bool(np.greater_equal(source.src_space.get_select_bounds()[1], shape).any())
        if short:
            raise FileProblemError(f"{taken} too short, with the shape {shape}. Restore it")
        yield found


def _check_linked_file(group: Any, name: str) -> None:
    """h5py calls a link broken even if only the system failed to open its file. Raise that."""
    target = getattr(group.get(name, getlink=True), "filename", None)
    if target and (path := _beside(group, target)):
        opened(path).close()


def _beside(node: Any, name: str) -> str | None:
    """Return the path of a file that an HDF5 file refers to, if it exists."""
    paths = (os.path.join(os.path.dirname(node.file.filename), name), name)
    return next(filter(os.path.isfile, paths), None)
