"""What a pickle's instructions show without being run. `pickletools.opcodes` explains each."""

import functools
import pickle
import re
from typing import BinaryIO

# Each reference at most doubles the objects that a pickle stands for. So these allow 2**24 of them,
# which is within the limit on expansion, and nesting that the C stack has room for.
_SMALL_BYTES, _FEW_REFERENCES = 1 << 10, 14
_STEP_BYTES = 1 << 13
# Instructions whose argument starts with its length, by the size of that length.
_LONG = dict.fromkeys(b"XBT\x8b", 4) | dict.fromkeys(b"\x8d\x8e\x96", 8)


def _plain() -> bytes:
    """Return a pattern for an instruction that repeats no object, and allocates little."""

    def counted(zeros: bytes) -> bytes:
        return b"|".join(rb"\x%02x%s.{%d}" % (size, zeros, size) for size in range(256))

    return (
        rb"[()t\x85-\x89\]ae}suNQRb\x93\x94]|[Kq].|M..|J....|G.{8}|c[^\n]*+\n[^\n]*+\n"
        rb"|[CU\x8a\x8c](?:%s)|X(?:%s)" % (counted(b""), counted(rb"\x00{3}"))
    )


@functools.cache
def _harmless() -> re.Pattern[bytes]:
    start = rb"\x80[\x02-\x05](?:\x95.{8})?"
    plain = b"(?:%s)*" % _plain()
    return re.compile(rb"%s((?:%s(?:h.|(?=\.))){1,%d}\.)" % (start, plain, _FEW_REFERENCES), re.S)


@functools.cache
def _short() -> re.Pattern[bytes]:
    others = rb"[h\x80].|r....|\x95.{8}|[012\x81\x8f-\x92\x98]"
    return re.compile(b"(?:%s|%s)*" % (_plain(), others), re.S)


def take_if_harmless(file: BinaryIO) -> bytes | None:
    """Read the next pickle if it is too small to pass a limit while it runs, and else stay put.

    Its frame is left out, as the C unpickler could lose its place at the end of a wrong one.
    """
    start = file.tell()
    found = _harmless().match(file.read(_SMALL_BYTES))
    file.seek(start + (found.end() if found else 0))
    return None if found is None else found[1]


def referenced(file: BinaryIO) -> set[int] | None:
    """Return numbers among which are those of the objects that the next pickle uses again.

    The result is None for the protocols that are text, and for a damaged pickle.
    """
    start = place = file.tell()
    size, numbers = file.seek(0, 2), set(range(256))
    code = b""
    while place < size:
        file.seek(place)
        data = file.read(_STEP_BYTES)
        code = data[:1]
        if (run := _short().match(data)) and run.end():
            place += run.end()
        elif code == pickle.LONG_BINGET:
            numbers.add(int.from_bytes(data[1:5], "little"))
            place += 5
        elif code and (width := _LONG.get(code[0])):
            place += 1 + width + int.from_bytes(data[1 : 1 + width], "little")
        else:
            break
    file.seek(start)
    return numbers if code == pickle.STOP else None
