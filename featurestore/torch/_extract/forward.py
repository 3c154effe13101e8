"""Running a model on a batch, and picking out and pooling what is to be stored."""

import contextlib
import difflib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from featurestore._base.arguments import listing, names_of
from featurestore._errors import ArgumentError, ArgumentTypeError, SchemaError
from featurestore.torch._extract.samples import Feed
from featurestore.torch._tensors import check_callable

Layers: TypeAlias = str | nn.Module | Iterable[str] | Mapping[str, str | nn.Module]
Pool: TypeAlias = str | Callable[[Tensor], Tensor] | None

_POOLS = ("mean", "max", "first", "flatten")


@dataclass(frozen=True)
class Forward:
    """`layers` maps each column to the name of a submodule. With none, the output is stored."""

    model: nn.Module
    layers: dict[str, str]
    pool: Pool | Mapping[str, Pool]
    forward: Callable[[Any, Any], Any] | None
    ragged: frozenset[str]

    @classmethod
    def check(
        cls, model: Any, layers: Layers | None, pool: Any, forward: Any, ragged: frozenset[str]
    ) -> Self:
        if not isinstance(model, nn.Module):
            raise ArgumentTypeError(
                f"extract needs a torch.nn.Module first, not a {type(model).__name__}."
            )
        check_callable(forward, "forward")
        for how in pool.values() if isinstance(pool, Mapping) else [pool]:
            if not (how is None or callable(how) or how in _POOLS):
                raise ArgumentError(
                    f"pool must be one of {listing(_POOLS)}, a function, or a dict of those by "
                    f"column, not {how!r:.80}."
                )
        # Ranks run unequal numbers of batches, which would hang DDP's collectives.
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        if layers is None:
            return cls(model, {}, pool, forward, ragged)
        # Compiled code skips hooks that are added later, and replicas would each call them.
        model = getattr(model, "_orig_mod", model)
        model = model.module if isinstance(model, nn.DataParallel) else model
        if isinstance(layers, str | nn.Module):
            layers = {"x": layers}
        elif not isinstance(layers, Mapping):
            layers = {name: name for name in names_of(layers)}
        if not layers:
            raise ArgumentError("layers is empty. Leave it out to store the model's output.")
        names = {column: _layer_name(model, layer) for column, layer in layers.items()}
        return cls(model, names, pool, forward, ragged)

    @contextlib.contextmanager
    def prepared(self, device: Any) -> Iterator[Callable[[Feed], dict[str, Any]]]:
        """Yield a function from a batch to its columns. Afterwards the model is as it was."""
        model = self.model
        homes = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
        captured: dict[str, Tensor] = {}
        with contextlib.ExitStack() as stack:
            stack.callback(_restore_modes, model, {m: m.training for m in model.modules()})
            model.eval()
            if device is None:
                first = next(itertools.chain(model.parameters(), model.buffers()), None)
                device = "cpu" if first is None else first.device
            elif len(homes) > 1:
                raise ArgumentError("The model lies on several devices. Leave device out.")
            elif homes:
                stack.callback(model.to, homes.pop())
                model.to(device)
            for column, name in self.layers.items():
                hook = functools.partial(self._capture, captured, column)
                stack.enter_context(model.get_submodule(name).register_forward_hook(hook))
            yield functools.partial(self._run, device, captured)

    def _capture(self, captured: dict[str, Tensor], column: str, *call: Any) -> None:
        name = self.layers[column]
        if column in captured:
            raise ArgumentError(
                f"The layer {name!r} runs more than once in a forward pass, so it has no one "
                "output. Name the block around it, or compute the features in forward=."
            )
        # A copy, as the next layer may work in place.
        captured[column] = _first_tensor(call[-1], f"The layer {name!r}").clone()

    def _run(self, device: Any, captured: dict[str, Tensor], feed: Feed) -> dict[str, Any]:
        with torch.no_grad():
            passes = [
                self._pass(_moved(inputs, device), rows, captured) for inputs, rows in feed.runs
            ]
        if clashes := [name for name in feed.columns if name in passes[0]]:
            raise SchemaError(
                f"The dataset already gives the column {listing(clashes)}. Store the features "
                "under another name."
            )
        features = {name: self._joined(name, [p[name] for p in passes]) for name in passes[0]}
        return features | feed.columns

    def _pass(self, inputs: Any, rows: int, captured: dict[str, Tensor]) -> dict[str, Any]:
        captured.clear()
        output = (self.forward or _call)(self.model, inputs)
        if self.layers:
            if idle := [name for column, name in self.layers.items() if column not in captured]:
                raise ArgumentError(
                    f"The layer {listing(idle)} did not run in the forward pass. If it is a list "
                    "of layers, name one of its members."
                )
            found = {column: captured.pop(column) for column in self.layers}
        elif self.forward is not None and type(output) is dict and output:
            found = {name: _first_tensor(value, "forward") for name, value in output.items()}
        else:
            found = {"x": _first_tensor(output, "forward" if self.forward else "The model")}
        pools = self.pool if isinstance(self.pool, Mapping) else dict.fromkeys(found, self.pool)
        if strays := [name for name in pools if name not in found]:
            raise ArgumentError(
                f"pool names {listing(strays)}, but the features are {listing(found)}."
            )
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        return {
            name: self._reduced(name, tensor, pools.get(name), rows, mask)
            for name, tensor in found.items()
        }

    def _reduced(self, name: str, tensor: Tensor, how: Pool, rows: int, mask: Any) -> Any:
        """Return a column's rows on the CPU, in memory that the model will not write to again."""
        if callable(how):
            tensor, how, mask = _first_tensor(how(tensor), "pool"), None, None
        if len(tensor) != rows:
            raise SchemaError(
                f"Column {name!r} got an output of shape {tuple(tensor.shape)} for {rows} samples, "
                "but rows must lie on the first axis. Rearrange it with a function as pool=."
            )
        ragged = name in self.ragged
        real = None
        if how in ("mean", "max", "first") or (ragged and how is None):
            real = _real_steps(name, tensor, mask)
        if how is not None:
            tensor, real = _pooled(tensor, how, real), None
        tensor = tensor.to("cpu", copy=True)
        if real is not None:
            return [row[keep] for row, keep in zip(tensor, real.cpu(), strict=True)]
        return list(tensor) if ragged else tensor

    def _joined(self, name: str, parts: list[Any]) -> Any:
        if name in self.ragged:
            return [row for part in parts for row in part]
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            raise SchemaError(
                f"Column {name!r} got rows of different shapes, such as "
                f"{' and '.join(map(str, sorted(shapes)[:2]))}. Pass ragged=[{name!r}] to keep "
                'them whole, or pool="mean" for one vector each.'
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _layer_name(model: nn.Module, layer: Any) -> str:
    modules = dict(model.named_modules(remove_duplicate=False))
    name = next((name for name, module in modules.items() if module is layer), layer)
    if not isinstance(name, str) or name not in modules:
        close = difflib.get_close_matches(str(name), modules, n=3)
        raise ArgumentError(
            f"The model has no layer {name!r:.80}. Try {listing(close or list(modules)[1:])}; "
            "model.named_modules() lists them all."
        )
    if isinstance(modules[name], torch.jit.ScriptModule):
        raise ArgumentError("A TorchScript model's layers cannot be watched. Use the original.")
    return name


def _restore_modes(model: nn.Module, modes: dict[nn.Module, bool]) -> None:
    model.train(modes[model])
    for module, training in modes.items():
        module.training = training


def _moved(item: Any, device: Any) -> Any:
    if isinstance(item, Tensor):
        return item.to(device)
    if isinstance(item, Mapping):
        return {key: _moved(value, device) for key, value in item.items()}
    if isinstance(item, tuple | list) and not all(isinstance(part, str) for part in item):
        return tuple(_moved(part, device) for part in item)
    return item


def _call(model: nn.Module, inputs: Any) -> Any:
    """Call a model as its signature asks."""
    if not isinstance(inputs, tuple | dict):
        return model(inputs)
    inner = getattr(model, "_orig_mod", model)
    inner = inner.module if isinstance(inner, nn.DataParallel) else inner
    if isinstance(inner, torch.jit.ScriptModule):
        return model(*inputs) if isinstance(inputs, tuple) else model(**inputs)
    signature = inspect.signature(inner.forward)
    parameters = signature.parameters.values()
    if isinstance(inputs, tuple):
        if all(isinstance(part, str) for part in inputs):
            return model(list(inputs))
        try:
            signature.bind(*inputs)
        except TypeError:
            raise ArgumentError(
                f"The last item of a sample is its target, which leaves {len(inputs)} inputs, but "
                f"the model takes {listing(signature.parameters)}. Return (input, target) from "
                "the dataset, or pass forward=lambda model, inputs: ... to choose among them."
            ) from None
        return model(*inputs)
    named = {key: value for key, value in inputs.items() if key in signature.parameters}
    tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if named:
        return model(**(tensors | named if takes_any else named))
    if takes_any and len(parameters) == 1:
        return model(**tensors)
    return model(*tensors.values()) if len(tensors) == 1 else model(inputs)


def _first_tensor(output: Any, who: str) -> Tensor:
    """Return the first tensor that has an axis, which leaves out a loss."""
    pending = [output]
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor) and item.ndim:
            return item
        if isinstance(item, Mapping | tuple | list):
            pending += reversed(list(item.values() if isinstance(item, Mapping) else item))
    raise SchemaError(f"{who} must return a tensor of rows, but returned {output!r:.80}.")


def _real_steps(name: str, tensor: Tensor, mask: Any) -> Tensor | None:
    """Return which steps of a `(batch, step, feature)` output are real, if any is padding."""
    if tensor.ndim != 3 or not isinstance(mask, Tensor) or mask.all():
        return None
    if mask.shape != tensor.shape[:2]:
        raise SchemaError(
            f"Column {name!r} has {tensor.shape[1]} steps and the attention_mask has shape "
            f"{tuple(mask.shape)}, so its padding cannot be told from its real steps. Leave the "
            "samples unpadded, and extract will run each at its own length."
        )
    return mask.to(tensor.device).bool()


def _pooled(tensor: Tensor, how: str, real: Tensor | None) -> Tensor:
    if how == "flatten":
        return tensor.reshape(len(tensor), -1)
    if tensor.ndim < 3:
        return tensor
    if real is not None:
        rows = (_pooled(row[keep][None], how, None) for row, keep in zip(tensor, real, strict=True))
        return torch.cat(list(rows))
    if tensor.ndim > 3:
        tensor = tensor.flatten(2)
        return tensor[..., 0] if how == "first" else _reduce(tensor, how, 2)
    return tensor[:, 0] if how == "first" else _reduce(tensor, how, 1)


def _reduce(tensor: Tensor, how: str, axis: int) -> Tensor:
    return tensor.mean(axis) if how == "mean" else tensor.amax(axis)
