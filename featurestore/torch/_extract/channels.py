"""Which axis of a model's output holds its channels. Pooling goes over the others.

Shapes do not show it: Swin gives `(batch, height, width, channel)`, and a stage of ResNet can give
`(batch, 64, 64, 64)`. So the axis is followed from the last operation that fixes it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from featurestore.torch._extract.nested import leaves

_LAST = ("layer_norm", "rms_norm", "embedding")
_JOINS = ("cat", "concat", "concatenate")


class ChannelTracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # Axes count from the end, so that they survive a squeezed or moved batch axis.
        self.axes: Any = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.layout == torch.strided and not result.is_nested:
            axis = self._axis(getattr(func, "__name__", ""), args, kwargs or {}, result)
            if axis is not None:
                self.axes[result] = axis
        return result

    def _axis(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> int | None:
        if name.startswith("conv") and name[-2:] in ("1d", "2d", "3d"):
            return -1 - int(name[-2])
        if name in ("batch_norm", "group_norm", "instance_norm") and result.ndim > 3:
            return 1 - result.ndim
        over = args[1] if len(args) > 1 else kwargs.get("normalized_shape", ())
        if name in _LAST and (name == "embedding" or len(over) == 1):
            return -1
        sources = [x for _, x in leaves(args) if isinstance(x, Tensor) and x in self.axes]
        if name == "linear":
            # In a sequence, a linear layer may mix the steps instead, as in MLP-Mixer.
            return -1 if result.ndim > 3 or any(self.axes[x] == -1 for x in sources) else None
        if name not in _JOINS:
            sources = [x for x in sources if x.shape == result.shape] or sources
        axes = {_followed(x, self.axes[x], result, name in _JOINS) for x in sources}
        return axes.pop() if len(axes) == 1 else None


def _followed(source: Tensor, axis: int, result: Tensor, is_joined: bool) -> int | None:
    """Return the axis of a result that an axis of one of its arguments became."""
    fitting = [at for at in range(-result.ndim, 0) if result.shape[at] == source.shape[axis]]
    if result.data_ptr() == source.data_ptr() and source.shape[axis] > 1:
        # A view, such as a permutation, keeps each axis's stride.
        fitting = [at for at in fitting if result.stride(at) == source.stride(axis)]
    elif result.ndim == source.ndim and (is_joined or axis in fitting):
        return axis
    return fitting[0] if len(fitting) == 1 else None


@contextlib.contextmanager
def tracing_channels() -> Iterator[Any]:
    """Yield a mapping that gains each tensor whose channel axis is known."""
    with contextlib.ExitStack() as stack:
        # Compiled code would be compiled again around the tracer. Only its users import dynamo.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield stack.enter_context(ChannelTracer()).axes
