"""Digests of a model, a dataset and the functions around them, equal from one run to the next."""

import contextlib
import dis
import functools
import hashlib
import inspect
import os
import re
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from featurestore._base.optional import is_instance
from featurestore.torch._dataset import Dataset
from featurestore.torch._extract.model import class_name, is_leaf
from featurestore.torch._seeds import seeded

# Of a dataset that can only be read a sample at a time, this many samples are compared. They are
# the first, so that repairing a later sample that stopped a run does not prevent its resumption.
_PROBES = 4
# Of a larger array, evenly spaced rows of about this size in all are compared.
_ARRAY_BYTES = 1 << 30
# Where torchvision's and Hugging Face's datasets list their contents.
_LISTINGS = ("samples", "targets", "_fingerprint")
# Speech models use this weight in training only. Their checkpoints lack it, so each load draws it.
_UNUSED = "masked_spec_embed"
# Variables that differ from process to process, and change no feature.
_PLACE = re.compile("device|rank", re.IGNORECASE)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def digest(value: Any) -> str:
    total = hashlib.sha256()
    for data in _to_hash(value):
        total.update(data.encode(errors="backslashreplace") if isinstance(data, str) else data)
    return total.hexdigest()


def describe_model(model: torch.nn.Module) -> Any:
    weights = dict(model.named_buffers()) | model.state_dict()
    return (
        [(name, type(part).__name__, part.extra_repr()) for name, part in model.named_modules()],
        {name: value for name, value in weights.items() if not name.endswith(_UNUSED)},
    )


class Weights:
    """Digests of a model's weights that do not depend on their device, names or wrappers."""

    def __init__(self, model: torch.nn.Module) -> None:
        state = {k: v for k, v in model.state_dict().items() if not k.endswith(_UNUSED)}
        self._is_offloaded = any(getattr(value, "is_meta", False) for value in state.values())
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._digests = {name: digest(value) for name, value in state.items()}

    def digest(self, without: Collection[torch.nn.Module]) -> str | None:
        """It covers the kinds of the innermost modules too, as some have no weights."""
        if self._is_offloaded:
            return None
        modules = self._modules
        kinds = [class_name(m) for m in modules.values() if is_leaf(m) and m not in without]
        owners = {name: modules.get(name.rpartition(".")[0]) for name in self._digests}
        used = [value for name, value in self._digests.items() if owners[name] not in without]
        return digest((kinds, used))[:32]


def describe_dataset(dataset: Any) -> Any:
    if isinstance(dataset, torch.Tensor | np.ndarray):
        return _contents(dataset)
    # Random augmentation must not make a dataset look new.
    with seeded("probe"):
        probes = [dataset[row] for row in range(min(len(dataset), _PROBES))]
    return len(dataset), probes, _contents(dataset)


def _contents(dataset: Any) -> Any:
    """Return what can be learned of all samples without loading them."""
    if isinstance(dataset, torch.Tensor | np.ndarray):
        return _thinned(dataset)
    if isinstance(dataset, Subset):
        return np.asarray(dataset.indices), _contents(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return dataset.cumulative_sizes, list(map(_contents, dataset.datasets))
    if isinstance(dataset, TensorDataset):
        return list(map(_thinned, dataset.tensors))
    if isinstance(dataset, Dataset):
        return dataset._view.fingerprint
    if isinstance(dataset, list | tuple):
        return dataset
    attributes, rows = getattr(dataset, "__dict__", {}), (len(dataset),)
    held = {name: attributes.get(name) for name in _LISTINGS}
    for name, value in attributes.items():
        if isinstance(value, torch.Tensor | np.ndarray) and value.shape[:1] == rows:
            held[name] = _thinned(value)
        elif is_instance(value, "pandas", "Series") and value.shape == rows:
            held[name] = _thinned(value.to_numpy())
        elif is_instance(value, "pandas", "DataFrame") and value.shape[:1] == rows:
            held[name] = {label: _thinned(column.to_numpy()) for label, column in value.items()}
        elif isinstance(value, list | tuple) and (len(value),) == rows:
            # Only names and labels, since other items may be a cache that fills as rows are read.
            held[name] = held.get(name) or list(filter(_is_plain, value)) or None
    return {name: value for name, value in held.items() if value is not None}


def _is_plain(value: Any) -> bool:
    """Whether this is a number, a string or a path, or a tuple of those."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | np.generic | os.PathLike)


def _thinned(array: Any) -> Any:
    return len(array), array[:: array.nbytes // _ARRAY_BYTES + 1]


def _to_hash(value: Any) -> Iterator[Any]:
    """Yield text and bytes that stand for a value. Of an unknown object only the class counts."""
    if isinstance(value, torch.Tensor):
        yield from _tensor_to_hash(value)
    elif isinstance(value, np.ndarray | np.generic):
        yield f"array {value.dtype} {value.shape}"
        if value.dtype.kind in "OT":
            yield from _to_hash(value.tolist())
        else:
            yield from (block.tobytes() for block in _blocks(np.atleast_1d(value)))
    elif isinstance(value, Mapping):
        yield from _to_hash(list(value.items()))
    elif isinstance(value, list | tuple):
        yield f"list {len(value)}"
        for item in value:
            yield from _to_hash(item)
    elif isinstance(value, frozenset):
        yield from _to_hash(sorted(map(digest, value)))
    elif isinstance(value, str | bytes | int | float | complex | torch.dtype | None):
        yield _ADDRESS.sub("", f"{value!r};")
    elif isinstance(value, os.PathLike):
        yield from _to_hash(os.fspath(value))
    elif isinstance(value, torch.nn.Module):
        yield from _to_hash(describe_model(value))
    elif isinstance(value, functools.partial):
        yield from _to_hash((value.func, value.args, value.keywords))
    elif isinstance(value, types.MethodType):
        yield from _to_hash(value.__func__)
    elif isinstance(value, types.FunctionType):
        defaults = value.__defaults__, value.__kwdefaults__
        yield from _to_hash((value.__code__, defaults, _settings(value)))
    elif isinstance(value, types.CodeType):
        yield from _to_hash((value.co_code, value.co_consts, value.co_names))
    elif hasattr(value, "__array_interface__") or is_instance(value, "pandas", "Series"):
        yield from _to_hash(np.asarray(value))
    else:
        yield value.__name__ if inspect.isroutine(value) else type(value).__name__


def _tensor_to_hash(tensor: torch.Tensor) -> Iterator[Any]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    yield f"tensor {tensor.dtype} {tuple(tensor.shape)}"
    for block in _blocks(torch.atleast_1d(tensor)):
        flat = torch.empty(block.numel(), dtype=block.dtype, device="cpu")
        flat.view(block.shape).copy_(block)
        yield flat.view(torch.uint8).numpy()


def _blocks(array: Any) -> Iterator[Any]:
    step = max((8 << 20) * len(array) // max(array.nbytes, 1), 1)
    return (
        array[start : start + step] for start in range(0, len(array) * bool(array.nbytes), step)
    )


def _settings(function: types.FunctionType) -> dict[str, Any]:
    """Return the numbers and strings that a function reads from outside, such as a layer number."""
    steps = list(_instructions(function.__code__))
    counters = {step.argval for step in steps if step.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    outer = {name: function.__globals__.get(name) for name in loaded}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A variable that has not been assigned yet has an empty cell.
        with contextlib.suppress(ValueError):
            outer[name] = cell.cell_contents
    return {
        name: value
        for name, value in sorted(outer.items())
        if _is_plain(value) and not (name in counters or _PLACE.search(name))
    }


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield those of the comprehensions and functions inside too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
