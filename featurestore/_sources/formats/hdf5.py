"""HDF5, through h5py. netCDF 4 and AnnData are conventions within it."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from featurestore._base.optional import require
from featurestore._sources.formats import limits, netcdf
from featurestore._sources.formats.lazy import Chunked, Entries, Held, Lazy, Unreadable
from featurestore._sources.formats.sparse import Sparse
from featurestore._sources.problems import FileProblemError

# HDF5 counts its cache in the file's bytes, and an object takes some twenty times that in memory.
_OBJECT_CACHE_BYTES = 1 << 18


def records(path: str, trust: bool) -> Generator[Any, None, None]:
    with opened(path) as file:
        marked = any(name in file.attrs for name in ("_NCProperties", "_nc3_strict", "Conventions"))
        _limit_cache(file, 8 * _OBJECT_CACHE_BYTES)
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


def _limit_cache(file: Any, size: int) -> None:
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    # HDF5 allows no more than this.
    config.initial_size = config.min_size = config.max_size = min(size, 128 << 20)
    file.id.set_mdc_config(config)


class _Group(Entries):
    def __init__(self, group: Any, above: tuple[Any, ...], *, is_netcdf: bool) -> None:
        if len(above) > limits.MAX_NESTING:
            raise limits.too_deep()
        super().__init__(len(group), self._links)
        self._group, self._above, self._is_netcdf = group, above, is_netcdf

    def attributes(self) -> Mapping[str, Any]:
        return _attributes(self._group)

    def __contains__(self, name: object) -> bool:
        plain = isinstance(name, str) and name not in ("", ".") and "/" not in name
        return plain and bool(self._group.id.links.exists(str(name).encode()))

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._open(name)

    def items(self) -> Any:
        if not self._is_netcdf:
            return super().items()
        found = {name: self._open(name) for name in self if not _is_axis(self._group.get(name))}
        return found.items()

    def _links(self) -> Iterator[tuple[str, Callable[[], Any]]]:
        """h5py's own iterator starts from the first link for each next one."""
        from h5py import h5, h5o

        names, group = bytearray(), self._group.id
        if len(self) > 1000:
            heap = h5o.get_info(group).meta_size.obj.heap_size
            # The group's names are one entry of the cache, which every lookup needs.
            _limit_cache(self._group.file, _OBJECT_CACHE_BYTES + heap)
        tracked = group.get_create_plist().get_link_creation_order()
        group.links.iterate(
            lambda name: names.extend(name + b"\0"),
            idx_type=h5.INDEX_CRT_ORDER if tracked else h5.INDEX_NAME,
        )
        start = 0
        while (stop := names.find(0, start)) >= 0:
            try:
                name, start = names[start:stop].decode(), stop + 1
            except UnicodeDecodeError as error:
                raise FileProblemError(
                    f"has a name that is not UTF-8, {bytes(error.object)!r:.80}. Rename it"
                ) from None
            yield name, functools.partial(self._open, name)

    def _open(self, name: str) -> Any:
        import h5py

        # Not through h5py's Group, which takes longer to open a small dataset than to read it.
        try:
            found = h5py.h5o.open(self._group.id, name.encode())
        except KeyError:
            _check_linked_file(self._group, name)
            return Unreadable(FileProblemError(f"has a broken link, {name!r}. Restore it"))
        if isinstance(found, h5py.h5d.DatasetID):
            return self._with_genes(name, self._array(h5py.Dataset(found, readonly=True)))
        if not isinstance(found, h5py.h5g.GroupID):
            return None
        if (node := h5py.Group(found)) in (*self._above, self._group):
            return None
        group = _Group(node, (*self._above, self._group), is_netcdf=self._is_netcdf)
        return self._with_genes(name, _encoded(node, group)) if len(node.attrs) else group

    def _with_genes(self, name: str, entry: Any) -> Any:
        """AnnData names the features of `X` in the index of `var`."""
        if name == "X" and isinstance(entry, Lazy):
            var = self._group.get("var")
            index = var.get(var.attrs["_index"]) if var and "_index" in var.attrs else None
            if hasattr(index, "dtype"):
                entry.axes = functools.partial(netcdf.labelled_axes, ("obs", "var"), {"var": index})
        return entry

    def _array(self, dataset: Any) -> Lazy | None:
        if dataset.shape is None:
            return None
        try:
            check_readable(dataset)
        except FileProblemError as error:
            return Unreadable(error)
        if not self._is_netcdf:
            return _Dataset(dataset, functools.partial(self._attributes_of, dataset))
        variable = netcdf.variable(dataset.name, dataset, _attributes(dataset))
        variable.axes = functools.partial(_axes, dataset)
        return variable

    def _attributes_of(self, dataset: Any) -> Mapping[str, Any]:
        """Return a dataset's attributes, over those of the groups between it and the root."""
        import h5py

        found: dict[str, Any] = {}
        for node in (*self._above, self._group, dataset)[1:]:
            found |= _attributes(node)
        if names := h5py.check_enum_dtype(dataset.dtype):
            found.setdefault("names", names)
        return found


class _Dataset(Chunked):
    def has_unwritten_values(self) -> bool:
        return any(map(_has_unwritten_values, _with_sources(self._array, set(), whole=True)))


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
    found: dict[str, Any] = {}
    for name in netcdf.described(dict.fromkeys(node.attrs)):
        try:
            found[name] = node.attrs[name]
        except (OSError, TypeError) as error:
            # h5py has no type for it. No store can keep this either, so it is reported as dropped.
            found[name] = error
    return found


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


def _encoded(node: Any, group: _Group) -> Any:
    """Return the column that a group of AnnData stands for, or else the group."""
    if "pandas_type" in node.attrs:
        problem = FileProblemError(
            f"has a DataFrame at {node.name!r}, in a layout of pandas' own. Pass "
            "pandas.read_hdf(path) to fst.write"
        )
        return Entries.of({**group, "DataFrame": Unreadable(problem)}, {})
    kind = node.attrs.get("encoding-type")
    if kind in ("csr_matrix", "csc_matrix"):
        return Sparse(kind[:3], node.attrs["shape"], dict(group.items()))
    if kind == "categorical":
        if ((codes := group["codes"].load()) < 0).any():
            return Unreadable(FileProblemError(f"has gaps in {node.name!r}. Fill them in"))
        return Held(group["categories"].load()[codes])
    return group


def check_readable(dataset: Any) -> None:
    """Refuse a dataset that HDF5 would read as zeros with no error, or could not decode."""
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
