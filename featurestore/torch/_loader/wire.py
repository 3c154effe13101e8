"""Messages from a worker to its loader, over a socket pair.

Arrays and tensors go as out-of-band pickle buffers into fresh memory. So a view does not take its
base along, a buffer may be reused once it is sent, and a container's small /dev/shm never fills.
"""

import io
import pickle
import socket
import struct
from typing import Any

import numpy as np
import torch

_SIZE = struct.Struct("<Q")
# A smaller array is not worth a system call, and travels inside the pickle.
_OUT_OF_BAND_BYTES = 16 << 10


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        if value.is_nested or value.is_quantized or not (value.is_cpu and value.numel()):
            return NotImplemented
        dense = value.detach().resolve_conj().resolve_neg().contiguous()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (data, value.dtype, tuple(value.shape))


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def pack(message: Any) -> list[Any]:
    """Return the buffers to send, in order."""
    out_of_band: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < _OUT_OF_BAND_BYTES:
            return small
        out_of_band.append(buffer.raw())
        return False

    body = io.BytesIO()
    _Pickler(body, 5, buffer_callback=is_in_band).dump(message)
    head = pickle.dumps((body.getvalue(), [part.nbytes for part in out_of_band]))
    return [_SIZE.pack(len(head)) + head, *out_of_band]


def receive(channel: socket.socket) -> Any:
    """Return the next message. Raises EOFError if the other end has gone."""
    (size,) = _SIZE.unpack(_read(channel, _SIZE.size))
    body, sizes = pickle.loads(_read(channel, size))
    return pickle.loads(body, buffers=[_read(channel, size) for size in sizes])


def _read(channel: socket.socket, size: int) -> Any:
    out, done = np.empty(size, np.uint8), 0
    while done < size:
        if not (count := channel.recv_into(out.data[done:], 0, socket.MSG_WAITALL)):
            raise EOFError
        done += count
    return out
