"""One forward pass: calling the model, catching layers' outputs, and stopping after the last."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor, nn

from featurestore._base.arguments import listing, names_of
from featurestore._errors import ArgumentError, ArgumentTypeError, FeatureStoreError, warn
from featurestore.torch._extract import model as models
from featurestore.torch._extract.compare import rounding_of
from featurestore.torch._extract.inputs import Inputs
from featurestore.torch._extract.masks import (
    STANDARD,
    Padding,
    carried_over,
    find_padding,
    names_padding,
)
from featurestore.torch._extract.nested import Path, map_leaves
from featurestore.torch._extract.outputs import Given, features_in, given_in
from featurestore.torch._extract.pooling import OVER_STEPS, POOLS, Pool
from featurestore.torch._tensors import check_callable

Layers: TypeAlias = str | nn.Module | Iterable[str] | Mapping[str, str | nn.Module]


@dataclass(frozen=True)
class Forward:
    """`layers` maps each column to the name of a submodule. With none, the output is stored."""

    model: nn.Module
    layers: dict[str, str]
    pool: Pool | Mapping[str, Pool]
    function: Callable[[Any, Any], Any] | None
    ragged: frozenset[str]
    kept: tuple[str, ...]

    @classmethod
    def check(
        cls,
        model: Any,
        layers: Layers | None,
        pool: Any,
        function: Any,
        ragged: frozenset[str],
        kept: tuple[str, ...],
    ) -> Self:
        if not isinstance(model, nn.Module):
            raise ArgumentTypeError(
                f"extract needs a torch.nn.Module first, not a {type(model).__name__}."
            )
        models.check_weights(model)
        check_callable(function, "forward")
        for how in pool.values() if isinstance(pool, Mapping) else [pool]:
            if not (how is None or callable(how) or how in POOLS):
                raise ArgumentError(
                    f"pool must be one of {listing(POOLS)}, a function, or a dict of those by "
                    f"column, not {how!r:.80}."
                )
        # Ranks run unequal numbers of batches, which would hang DDP's collectives.
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        if layers is None:
            return cls(model, {}, pool, function, ragged, kept)
        # Compiled code skips hooks that are added later, and replicas would each call them.
        model = models.unwrapped(model)
        if isinstance(layers, str | nn.Module):
            layers = {"x": layers}
        elif not isinstance(layers, Mapping):
            layers = {name: name for name in names_of(layers)}
        if not layers:
            raise ArgumentError("layers is empty. Leave it out to store the model's output.")
        names = {column: models.layer_name(model, layer) for column, layer in layers.items()}
        return cls(model, names, pool, function, ragged, kept)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the inputs in a tuple. `function` may pass them on in any order."""
        return () if self.function else models.parameter_names(self.model)

    def pool_of(self, column: str) -> Pool:
        return self.pool.get(column) if isinstance(self.pool, Mapping) else self.pool

    def by_step(self, column: str) -> bool:
        """Whether a column is made of real steps: pooled over them, or ragged."""
        how = self.pool_of(column)
        return how in OVER_STEPS or (column in self.ragged and how != "flatten")

    @contextlib.contextmanager
    def prepared(self, device: Any) -> Iterator["Passes"]:
        """Afterwards the model is as it was."""
        with models.evaluating(self.model, device) as place, contextlib.ExitStack() as hooks:
            yield Passes(self, place, hooks)


class Result(NamedTuple):
    """Each column's tensor, and the inputs with any padding that only the pass revealed."""

    tensors: dict[str, Tensor]
    inputs: Inputs


class _Done(BaseException):
    """Every stored layer has run. A model's own `except Exception` must not catch this."""


@dataclass
class _Pass:
    inputs: Inputs
    given: list[Given]
    stops_early: bool
    captured: dict[str, Tensor] = field(default_factory=dict)
    entries: dict[str, list[Given]] = field(default_factory=dict)
    # The modules' arguments in which padding was found, if the inputs showed none.
    masks: set[tuple[nn.Module, str]] = field(default_factory=set)


class Passes:
    """Runs forward passes of a model that is in eval mode."""

    def __init__(self, forward: Forward, device: torch.device, hooks: contextlib.ExitStack) -> None:
        self.forward, self.device = forward, device
        # The dtype of the autocast around the model or inside it, once a pass has run.
        self.autocast: torch.dtype | None = None
        # Whether `forward` or the model has been seen to make a mask of its own.
        self.makes_masks = False
        # Arguments that looked like padding, but are the same for all rows.
        self._shared: set[tuple[nn.Module, str]] = set()
        model = forward.model
        self._dtypes = {weight.dtype for weight in model.parameters()}
        self._started = self._ran_in_full = False
        # None between passes, when a dataset or a pooling function may call the model.
        self._pass: _Pass | None = None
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

    @property
    def tolerance(self) -> float:
        """How far rounding alone may move a result from one batch size to another."""
        return rounding_of([*self._dtypes, self.autocast or torch.float32], self.device)

    def __call__(self, inputs: Inputs) -> Result:
        found, current = self._run(inputs)
        if shared := self._shared_masks(inputs, current):
            self._shared |= shared
            return self(inputs)
        return Result(found, current.inputs)

    def _shared_masks(self, inputs: Inputs, done: _Pass) -> set[tuple[nn.Module, str]]:
        """With as many rows as steps, a causal mask looks like padding. One row alone tells."""
        is_square = any(padding.steps == inputs.rows for padding in done.inputs.paddings)
        if done.masks and is_square and inputs.rows > 1:
            shortfalls = done.inputs.shortfalls()
            # A model that cannot run one row gives nothing to go by.
            with contextlib.suppress(Exception), models.leaving_no_trace(self.forward.model):
                _, alone = self._run(inputs.row(shortfalls.index(max(shortfalls))))
                return done.masks - alone.masks
        return set()

    def _run(self, inputs: Inputs) -> tuple[dict[str, Tensor], _Pass]:
        forward = self.forward
        # Copies, as the model may work in place, and the same rows may be run again.
        values = map_leaves(self._copied, inputs.values)
        # Only a whole pass shows that a layer runs twice. That waits for a cheap, single row.
        stops_early = self._ran_in_full or (inputs.rows > 1 and not self._started)
        current = _Pass(inputs, given_in(values), stops_early)
        self._started = True
        self._see_autocast()
        with torch.no_grad():
            output = self._output(values, current)
            self._first_hooks.close()
            found = (
                self._layers(output, current) if forward.layers else self._named(output, current)
            )
            if isinstance(forward.pool, Mapping) and (strays := forward.pool.keys() - found):
                raise ArgumentError(
                    f"pool names {listing(sorted(strays))}, but the features are {listing(found)}."
                )
            for name, tensor in found.items():
                if callable(how := forward.pool_of(name)):
                    found[name] = features_in(how(tensor), "pool").clone()
                self._dtypes |= {tensor.dtype, found[name].dtype}
        return found, current

    def _copied(self, _: Any, leaf: Any) -> Any:
        return leaf.to(self.device, copy=True) if isinstance(leaf, Tensor) else leaf

    def _output(self, values: Any, current: _Pass) -> Any:
        forward = self.forward
        try:
            self._pass = current
            if forward.function:
                output = forward.function(forward.model, values)
            else:
                output = models.call(forward.model, values, forward.kept)
        except _Done:
            return None
        except Exception as error:
            # What fails after the deepest stored layer would not have run in any other pass.
            stored = forward.layers and len(current.captured) == len(forward.layers)
            if not stored or isinstance(error, FeatureStoreError):
                raise
            output = None
        finally:
            self._pass = None
        self._ran_in_full = True
        return output

    def _layers(self, output: Any, current: _Pass) -> dict[str, Tensor]:
        layers = self.forward.layers
        if idle := [name for column, name in layers.items() if column not in current.captured]:
            raise ArgumentError(
                f"The layer {listing(idle)} did not run in the forward pass. If it is a list of "
                "layers, name one of its members."
            )
        if self.forward.function and type(output) is dict and output:
            warn(
                f"With layers=, only the layers are stored, and not the {listing(output)} that "
                "forward returns. To store those too, return the layers' outputs from forward, and "
                "leave layers out."
            )
        return {column: current.captured[column] for column in layers}

    def _named(self, output: Any, current: _Pass) -> dict[str, Tensor]:
        who = "forward" if self.forward.function else "The model"
        is_columns = self.forward.function and type(output) is dict and output
        # Copies, as the model may write to the same memory in its next pass.
        return {
            name: features_in(value, who, current.given, by_step=self.forward.by_step(name)).clone()
            for name, value in (output if is_columns else {"x": output}).items()
        }

    def _enter(self, column: str, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Note the entries of the dicts that a layer gets, since it may add its result to them."""
        if self._pass is not None:
            dicts = [value for value in (*args, *kwargs.values()) if isinstance(value, Mapping)]
            self._pass.entries[column] = given_in(dicts)

    def _capture(self, column: str, _: nn.Module, args: Any, output: Any) -> None:
        current, name = self._pass, self.forward.layers[column]
        if current is None:
            return
        if column in current.captured:
            raise ArgumentError(
                f"The layer {name!r} runs more than once in a forward pass, so it has no one "
                "output. Name the block around it, or compute the features in forward=."
            )
        given, by_step = current.given + current.entries[column], self.forward.by_step(column)
        # A copy, as the next layer may work in place.
        tensor = features_in(output, f"The layer {name!r}", given, by_step=by_step)
        current.captured[column] = tensor.clone()
        if current.stops_early and len(current.captured) == len(self.forward.layers):
            raise _Done

    def _see_mask(self, names: tuple[str, ...], module: nn.Module, args: Any, kwargs: Any) -> None:
        """Catch a mask that is not among the inputs, as when `forward` tokenizes text."""
        if self._pass is None or (inputs := self._pass.inputs).paddings:
            return
        arguments = dict(zip(names, args, strict=False)) | kwargs
        own = {key: value for key, value in arguments.items() if (module, key) not in self._shared}
        named = [each for each in find_padding(own, inputs.rows) if _named_sources(each)]
        if named:
            paddings = [carried_over(each, inputs.values, inputs.rows) for each in named]
            self._pass.inputs, self.makes_masks = replace(inputs, paddings=paddings), True
            self._pass.masks = {(module, at[0]) for each in named for at in _named_sources(each)}

    def _see_autocast(self, *_: Any) -> None:
        kind = self.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            self.autocast = torch.get_autocast_dtype(kind)


def _named_sources(padding: Padding) -> list[Path]:
    paths = [padding.lengths] if padding.lengths else list(padding.axes)
    return [path for path in paths if names_padding(str(path[-1]))]


def _takes_mask(module: nn.Module) -> bool:
    return any(map(STANDARD.fullmatch, models.parameter_names(module)))


def _has_matrix(module: nn.Module) -> bool:
    return any(weight.ndim > 1 for weight in module.parameters(recurse=False))
