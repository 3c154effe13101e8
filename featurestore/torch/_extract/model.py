"""A user's model: how to call it, where to run it, and how to leave it as it was found."""

import contextlib
import difflib
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from featurestore._base.arguments import listing
from featurestore._base.optional import is_instance
from featurestore._errors import ArgumentError, FeatureStoreError
from featurestore.torch._extract.masks import names_padding
from featurestore.torch._extract.nested import is_flat, is_named
from featurestore.torch._seeds import seeded

Device: TypeAlias = str | int | torch.device | None

# torch raises a plain RuntimeError for many failures of an allocator or a driver.
_MACHINE = re.compile(r"out of memory|allocate memory|CUDA error|HIP error|CU[A-Z]+_STATUS")


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside `torch.compile` and `DataParallel`."""
    model = getattr(model, "_orig_mod", model)
    return model.module if isinstance(model, nn.DataParallel) else model


def class_name(module: nn.Module) -> str:
    """TorchScript keeps that of the original."""
    return str(getattr(module, "original_name", type(module).__name__))


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    inner = unwrapped(module)
    if isinstance(inner, torch.jit.ScriptModule):
        arguments = getattr(getattr(inner, "forward", None), "schema", None)
        return tuple(argument.name for argument in arguments.arguments[1:]) if arguments else ()
    # Functions that are written in C have no signature.
    with contextlib.suppress(ValueError):
        return tuple(inspect.signature(inner.forward).parameters)
    return ()


def layer_name(model: nn.Module, layer: Any) -> str:
    modules = dict(model.named_modules(remove_duplicate=False))
    name = next((name for name, module in modules.items() if module is layer), layer)
    if not isinstance(name, str) or name not in modules:
        close = difflib.get_close_matches(str(name), modules, n=3)
        raise ArgumentError(
            f"The model has no layer {name!r:.80}. Try {listing(close or list(modules)[1:])}; "
            "model.named_modules() lists them all."
        )
    if isinstance(modules[name], torch.jit.ScriptModule):
        raise ArgumentError("A TorchScript model's layers take no hooks. Use the original.")
    return name


def outermost(module: nn.Module, wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """Yield the outermost wanted modules. Compiled code is left without hooks."""
    if isinstance(module, torch.jit.ScriptModule) or module._compiled_call_impl is not None:
        return
    if wanted(module):
        yield module
    elif unwrapped(module) is module:
        for child in module.children():
            yield from outermost(child, wanted)


def check_weights(model: nn.Module) -> None:
    """Refuse a model that does not hold all of its weights in this process."""
    for name, module in model.named_modules():
        weights = dict([*module.named_parameters(name, False), *module.named_buffers(name, False)])
        if is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel") or any(
            is_instance(each, "torch.distributed.tensor", "DTensor") for each in weights.values()
        ):
            raise ArgumentError(
                "The model's weights are sharded over ranks (FSDP or DTensor), so all ranks would "
                "have to run each pass together, and extract has each run its own rows. Load the "
                "full state dict into a plain copy of the model, and pass that."
            )
        absent = [key for key, tensor in weights.items() if tensor.is_meta]
        if absent and not _is_offloaded(model, name):
            raise ArgumentError(
                f"The model's weight {absent[0]!r} is on the meta device, so it has no values. "
                "Load them first, as with model.load_state_dict(state, assign=True)."
            )


def _is_offloaded(model: nn.Module, name: str) -> bool:
    """Whether `accelerate` brings in a module's weights for each pass."""
    parts = name.split(".")
    around = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1))
    return any(hasattr(module, "_hf_hook") for module in around)


@contextlib.contextmanager
def evaluating(model: nn.Module, device: Device) -> Iterator[torch.device]:
    """Put the model in eval mode on a device, and afterwards back. Yield where its inputs go."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    homes = list(dict.fromkeys(tensor.device for tensor in tensors))
    present = [home for home in homes if home.type != "meta"]
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        # This runs first, for a model whose own `train` does more than set the flags.
        stack.callback(model.train, model.training)
        model.eval()
        if device is None:
            device = present[0] if present else "cpu"
        elif len(homes) > 1 or homes != present:
            raise ArgumentError("The model lies on several devices. Leave device out.")
        elif homes:
            stack.callback(model.to, homes[0])
            model.to(device)
        device = torch.device(device)
        # Custom kernels, such as Triton's, launch on the current device and not on the tensor's.
        if device.type in ("cuda", "xpu"):
            stack.enter_context(torch.get_device_module(device).device(device))
        yield device


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, seed: int = 0) -> Iterator[None]:
    """Keep passes that are only checks from advancing a model's counters, caches and generators."""
    saved = [(m, type(m), dict(vars(m)), dict(m.named_buffers("", False))) for m in model.modules()]
    try:
        with seeded("check", seed):
            yield
    finally:
        for module, kind, attributes, buffers in saved:
            # A lazy module changes its class when it first runs, and cannot go back.
            if type(module) is kind and not isinstance(module, torch.jit.ScriptModule):
                vars(module).update(attributes)
                module._buffers.update(buffers)


def is_refusal(error: Exception) -> bool:
    """Whether the user's code may have raised this because it cannot take such inputs.

    A failure of the machine says nothing of the inputs, and may have spoiled the CUDA context.
    """
    others = FeatureStoreError, Warning, MemoryError, OSError, torch.OutOfMemoryError
    return not (isinstance(error, others) or _MACHINE.search(str(error)))


@contextlib.contextmanager
def trial(model: nn.Module, seed: int = 0) -> Iterator[None]:
    """A pass to learn from, which is skipped if the model refuses it. It must vouch for no row."""
    try:
        with leaving_no_trace(model, seed):
            yield
    except Exception as error:
        if not is_refusal(error):
            raise


def call(model: nn.Module, inputs: Any, kept: Collection[str]) -> Any:
    """Call a model as its signature asks. It gets a `kept` entry only if it has a use for it."""
    if is_flat(inputs) and all(isinstance(part, str) for part in inputs):
        return model(list(inputs))
    if not isinstance(inputs, tuple | dict) or isinstance(inputs, PackedSequence):
        return model(inputs)
    inner = unwrapped(model)
    if isinstance(inner, torch.jit.ScriptModule):
        if isinstance(inputs, tuple):
            return model(*inputs)
        unused = set(kept) - set(parameter_names(inner))
        return model(**{key: value for key, value in inputs.items() if key not in unused})
    signature = inspect.signature(inner.forward)
    parameters = signature.parameters.values()
    if isinstance(inputs, tuple):
        try:
            signature.bind(*inputs)
        except TypeError:
            if is_named(inputs):
                return model(inputs)
            raise ArgumentError(
                f"The last item of a sample is its target, which leaves {len(inputs)} inputs, but "
                f"the model takes {listing(signature.parameters)}. Return (input, target) from "
                "the dataset, or pass forward=lambda model, inputs: ... to choose among them."
            ) from None
        return model(*inputs)
    named = {key: value for key, value in inputs.items() if key in signature.parameters}
    tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
    rest = {key: value for key, value in tensors.items() if key not in kept}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if named:
        return model(**(rest | named if takes_any else named))
    if takes_any and len(parameters) == 1:
        return model(**tensors)
    data = rest if rest and not any(names_padding(str(key)) for key in rest) else tensors
    return model(*data.values()) if len(data) == 1 else model(inputs)
