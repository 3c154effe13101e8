"""Which tensor of a model's or a layer's output holds the features."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from featurestore._errors import SchemaError
from featurestore.torch._extract.masks import STANDARD

# With the standard masks, these are inputs even if the model has made or changed them.
_TOKENIZED = ("input_ids", "token_type_ids", "position_ids")


class Given(NamedTuple):
    """A tensor that went in, its key if it was in a dict, and its count of in-place changes."""

    key: Any
    tensor: Tensor
    version: int


def given_in(item: Any) -> list[Given]:
    return [Given(key, tensor, _version(tensor)) for key, tensor in _tensors(item)]


def features_in(
    output: Any, who: str, given: Sequence[Given] = (), by_step: bool = False
) -> Tensor:
    """Return the first tensor that has an axis, which leaves out a loss, and is no input.

    It is a copy, as the next layer may work in place, and the next pass may reuse the memory.
    """
    tensors = list(_tensors(output))
    # `squeeze()` turns one row of one number into a scalar.
    tensors = [(key, tensor) for key, tensor in tensors if tensor.ndim] or tensors
    if not tensors:
        raise SchemaError(f"{who} must return a tensor of rows, but returned {output!r:.80}.")
    if len(tensors) > 1:
        tensors = [pair for pair in tensors if not _is_input(*pair, given)] or tensors
    # A SentenceTransformer adds its tokens' states first, and its result last.
    named = dict(tensors)
    wanted = ["token_embeddings"] * by_step + ["sentence_embedding"]
    return next((named[key] for key in wanted if key in named), tensors[0][1]).clone()


def _tensors(item: Any, key: Any = None) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(item, PackedSequence):
        yield key, pad_packed_sequence(item, batch_first=True)[0]
    elif isinstance(item, Tensor):
        # Inside `nn.TransformerEncoder`, padded rows are nested tensors.
        yield key, torch.nested.to_padded_tensor(item, 0) if item.is_nested else item
    elif isinstance(item, Mapping):
        for name, value in item.items():
            yield from _tensors(value, name)
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _tensors(part)


def _is_input(key: Any, tensor: Tensor, given: Sequence[Given]) -> bool:
    """Whether this is an input that was handed back unchanged, or a copy under the input's key."""
    if key in _TOKENIZED or STANDARD.fullmatch(str(key)):
        return True
    for one in given:
        if _version(one.tensor) != one.version:
            continue
        if tensor is one.tensor:
            return True
        if key is not None and key == one.key and tensor.shape == one.tensor.shape:
            return torch.equal(tensor, one.tensor.to(tensor))
    return False


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
