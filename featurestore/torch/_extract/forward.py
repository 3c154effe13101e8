"""One forward pass: calling the model, hooking layers' outputs, and stopping after the last."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from featurestore._base.arguments import listing, names_of
from featurestore._errors import ArgumentError, ArgumentTypeError
from featurestore.torch._extract import masks, outputs
from featurestore.torch._extract import model as models
from featurestore.torch._extract.inputs import Inputs
from featurestore.torch._extract.nested import Path, map_leaves, repacked
from featurestore.torch._extract.outputs import POOLS, FeatureColumn, Pool
from featurestore.torch._extract.tolerance import tolerance_of

Layers: TypeAlias = str | nn.Module | Iterable[str] | Mapping[str, str | nn.Module]


@dataclass
class Forward:
    """`layers` maps each column to the name of a submodule. With none, the output is stored."""

    model: nn.Module
    layers: dict[str, str]
    pool: Pool | Mapping[str, Pool]
    function: Callable[[Any, Any], Any] | None
    ragged: frozenset[str]
    kept: tuple[str, ...]

    def __post_init__(self) -> None:
        for how in self.pool.values() if isinstance(self.pool, Mapping) else [self.pool]:
            if not (how is None or callable(how) or how in POOLS):
                raise ArgumentError(
                    f"pool must be one of {listing(POOLS)}, a function, or a dict of those by "
                    f"column, not {how!r:.80}."
                )

    def column(self, name: str) -> FeatureColumn:
        pool = self.pool.get(name) if isinstance(self.pool, Mapping) else self.pool
        return FeatureColumn(name, pool, name in self.ragged)

    def unused(self, column: str, called: Collection[nn.Module]) -> set[nn.Module]:
        """Return modules with no part in a column, given those that were called before its layer.

        Such a head is often drawn anew at each load. A module that is declared before the layer
        counts even if it was not called, as an expert that other inputs would reach.
        """
        if column not in self.layers:
            # Hugging Face's base models have a pooler, whose output is never their first.
            model = models.unwrapped(self.model)
            is_plain = hasattr(model, "name_or_path") and not self.function
            pooler = getattr(model, "pooler", None) if is_plain else None
            return set(pooler.modules()) if isinstance(pooler, nn.Module) else set()
        layer = self.model.get_submodule(self.layers[column])
        later = itertools.dropwhile(lambda module: module is not layer, self.model.modules())
        watched = models.outermost(self.model, models.is_leaf)
        return set(later).intersection(watched).difference(layer.modules(), called)


def check_model(model: Any, layers: Layers | None) -> tuple[nn.Module, dict[str, str]]:
    """Return the module to call, and the name of each column's layer in it."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(
            f"extract needs a torch.nn.Module first, not a {type(model).__name__}."
        )
    models.check_weights(model)
    # Ranks run unequal numbers of batches, which would hang DDP's collectives.
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    if layers is None:
        return model, {}
    # Compiled code skips hooks that are added later, and replicas would each call them.
    model = models.unwrapped(model)
    if isinstance(layers, str | nn.Module):
        layers = {"x": layers}
    elif not isinstance(layers, Mapping):
        layers = {name: name for name in names_of(layers)}
    if not layers:
        raise ArgumentError("layers is empty. Leave it out to store the model's output.")
    return model, {column: models.layer_name(model, layer) for column, layer in layers.items()}


class _EarlyExit(BaseException):
    """Every stored layer has run. A model's own `except Exception` must not catch this."""


@dataclass
class Pass:
    # They gain any padding that only the pass reveals.
    inputs: Inputs
    given: list[outputs.Given]
    exits_early: bool
    # Each column's output.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # The tensors in the dicts that each column's layer got.
    entries: dict[str, list[outputs.Given]] = field(default_factory=dict)
    # The modules' arguments in which padding was found, if the inputs showed none.
    masks: set[tuple[nn.Module, str]] = field(default_factory=set)


class Passes:
    """Runs forward passes of a model that is in eval mode. Closing `hooks` removes its hooks."""

    def __init__(self, forward: Forward, device: torch.device, hooks: contextlib.ExitStack) -> None:
        self.forward, self.device, model = forward, device, forward.model
        # The dtype of the autocast around the model or inside it, once a pass has run.
        self.autocast: torch.dtype | None = None
        # Whether `forward` or the model has been seen to make a mask of its own.
        self.makes_masks = False
        # The innermost modules that the first pass called, and those before each column's output.
        self._called: set[nn.Module] = set()
        self.called_before: dict[str, frozenset[nn.Module]] = {}
        # Arguments that looked like padding, but are the same for all rows.
        self._causal_masks: set[tuple[nn.Module, str]] = set()
        self._dtypes = {weight.dtype for weight in model.parameters()}
        self._started = self._ran_in_full = self._moves_lengths = False
        self._parameters = () if forward.function else models.parameter_names(model)
        # None between passes, when a dataset or a pooling function may call the model.
        self._pass: Pass | None = None
        for column, name in forward.layers.items():
            layer = model.get_submodule(name)
            before, after = (functools.partial(f, column) for f in (self._enter, self._capture))
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after))
        watched = [*models.outermost(model, lambda m: m is model)] if forward.function else []
        for module in dict.fromkeys([*watched, *models.outermost(model, _takes_mask)]):
            see = functools.partial(self._see_mask, models.parameter_names(module))
            hooks.enter_context(module.register_forward_pre_hook(see, with_kwargs=True))
        self._first_hooks = hooks.enter_context(contextlib.ExitStack())
        for module in [*watched, *models.outermost(model, _has_matrix)]:
            self._first_hooks.enter_context(module.register_forward_pre_hook(self._see_autocast))
        for module in models.outermost(model, models.is_leaf) if forward.layers else ():
            note = module.register_forward_pre_hook(lambda called, _: self._called.add(called))
            self._first_hooks.enter_context(note)

    @property
    def tolerance(self) -> float:
        """How far rounding alone may move a result from one batch size to another."""
        return tolerance_of([*self._dtypes, self.autocast or torch.float32], self.device)

    def __call__(self, inputs: Inputs) -> Pass:
        done = self._run(inputs)
        # With as many rows as steps, a causal mask looks like padding. For one row it does not.
        is_square = any(padding.steps == inputs.rows for padding in done.inputs.paddings)
        if done.masks and is_square and inputs.rows > 1:
            amounts, causal = done.inputs.padding_amounts(), None
            with models.trial(self.forward.model):
                causal = done.masks - self._run(inputs.row(amounts.index(max(amounts)))).masks
            if causal:
                self._causal_masks |= causal
                return self(inputs)
        return done

    def _run(self, inputs: Inputs) -> Pass:
        """Lengths stay on the CPU, where packing needs them, unless the model objects."""
        lengths = set[Path]()
        if self.device.type != "cpu" and not self._moves_lengths:
            lengths = masks.lengths_among(inputs.values, inputs.rows, self._parameters)
            lengths |= {each.lengths for each in inputs.paddings if each.lengths}
        try:
            return self._run_with(inputs, on_cpu=lengths)
        except RuntimeError as error:
            if not (lengths and "device" in str(error) and models.is_refusal(error)):
                raise
        self._moves_lengths = True
        return self._run(inputs)

    def _run_with(self, inputs: Inputs, on_cpu: Collection[Path]) -> Pass:
        forward = self.forward
        values = repacked(map_leaves(functools.partial(self._placed, on_cpu), inputs.values))
        # Only a whole pass shows that a layer runs twice. That waits for a cheap, single row.
        exits_early = self._ran_in_full or (inputs.rows > 1 and not self._started)
        current, self._started = Pass(inputs, outputs.given_in(values), exits_early), True
        self._see_autocast()
        with torch.no_grad():
            output = self._output(values, current)
            self._first_hooks.close()
            tensors = current.tensors = self._features(output, current)
            if isinstance(forward.pool, Mapping) and (strays := forward.pool.keys() - tensors):
                raise ArgumentError(
                    f"pool names {listing(sorted(strays))}, but the outputs are {listing(tensors)}."
                )
            for name, tensor in tensors.items():
                if callable(pool := forward.column(name).pool):
                    tensors[name] = outputs.features_in(pool(tensor), "pool")
                self._dtypes |= {tensor.dtype, tensors[name].dtype}
        return current

    def _placed(self, on_cpu: Collection[Path], path: Path, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            # A copy, as the model may work in place, and the same rows may be run again.
            device = torch.device("cpu") if path in on_cpu else self.device
            return leaf.to(device, copy=True, non_blocking=device.type == "cuda")
        # Some batch objects move themselves in place, and return nothing.
        moved = leaf.to(self.device) if callable(getattr(leaf, "to", None)) else None
        return leaf if moved is None else moved

    def _output(self, values: Any, current: Pass) -> Any:
        forward, output = self.forward, None
        try:
            self._pass = current
            if forward.function:
                output = forward.function(forward.model, values)
            else:
                output = models.call(forward.model, values, forward.kept)
        except _EarlyExit:
            return None
        except Exception as error:
            # What fails after the deepest stored layer would not have run in any other pass.
            is_late = forward.layers and len(current.tensors) == len(forward.layers)
            if not (is_late and models.is_refusal(error)):
                raise
        finally:
            self._pass = None
        self._ran_in_full = True
        return output

    def _features(self, output: Any, current: Pass) -> dict[str, Tensor]:
        forward = self.forward
        if idle := [name for col, name in forward.layers.items() if col not in current.tensors]:
            raise ArgumentError(
                f"The layer {listing(idle)} did not run in the forward pass. If it is a list of "
                "layers, name one of its members."
            )
        if forward.layers:
            return {column: current.tensors[column] for column in forward.layers}
        who = "forward" if forward.function else "The model"
        is_columns = forward.function and type(output) is dict and output
        return {
            name: outputs.features_in(value, who, current.given, forward.column(name).by_step)
            for name, value in (output if is_columns else {"x": output}).items()
        }

    def _enter(self, column: str, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Note the entries of the dicts that a layer gets, since it may add its result to them."""
        if self._pass is not None:
            dicts = [value for value in (*args, *kwargs.values()) if isinstance(value, Mapping)]
            self._pass.entries[column] = outputs.given_in(dicts)

    def _capture(self, column: str, _: nn.Module, args: Any, output: Any) -> None:
        if (current := self._pass) is None:
            return
        who, by_step = (
            f"The layer {self.forward.layers[column]!r}",
            self.forward.column(column).by_step,
        )
        if column in current.tensors:
            raise ArgumentError(
                f"{who} runs more than once in a forward pass, so it has no one output. Name the "
                "block around it, or compute the features in forward=."
            )
        if column not in self.called_before:
            self.called_before[column] = frozenset(self._called)
        given = current.given + current.entries[column]
        current.tensors[column] = outputs.features_in(output, who, given, by_step)
        if current.exits_early and len(current.tensors) == len(self.forward.layers):
            raise _EarlyExit

    def _see_mask(self, names: tuple[str, ...], module: nn.Module, args: Any, kwargs: Any) -> None:
        """Catch a mask that is not among the inputs, as when `forward` tokenizes text."""
        if self._pass is None or (inputs := self._pass.inputs).paddings:
            return
        arguments = dict(zip(names, args, strict=False)) | kwargs
        arguments = {k: v for k, v in arguments.items() if (module, k) not in self._causal_masks}
        named = [each for each in masks.find_padding(arguments, inputs.rows) if each.named_inputs]
        if named:
            paddings = [masks.carried_over(each, inputs.values, inputs.rows) for each in named]
            self._pass.inputs, self.makes_masks = replace(inputs, paddings=paddings), True
            self._pass.masks = {(module, path[0]) for each in named for path in each.named_inputs}

    def _see_autocast(self, *_: Any) -> None:
        kind = self.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            self.autocast = torch.get_autocast_dtype(kind)


def _takes_mask(module: nn.Module) -> bool:
    return any(map(masks.STANDARD.fullmatch, models.parameter_names(module)))


def _has_matrix(module: nn.Module) -> bool:
    return any(weight.ndim > 1 for weight in module.parameters(recurse=False))
