"""The limits that a pickle must keep before Python's unpickler runs it.

That unpickler has no place for a check. It allocates whatever a length or a memo index asks for,
and hashing a key that is a deeply nested tuple crashes it or takes for ever.
"""

import collections
import pickletools
import re
from typing import BinaryIO

from featurestore._sources.file_errors import FileProblemError, JoblibError, damaged
from featurestore._sources.formats import limits
from featurestore._sources.formats.lazy import whole_file

# The bytes that give an argument's length, by pickletools' code for the kind of argument.
_PREFIXES = {-2: 1, -3: 4, -4: 4, -5: 8}
# The number of objects in anything but a tuple or a frozenset, and its levels of those.
_LEAF = (1, 0)
_INTEGER = re.compile(rb"K.|M..|J....", re.DOTALL)
_NUMBERS = re.compile(rb"((?:G.{8})++)|(?:%s)++" % _INTEGER.pattern, re.DOTALL)
# A pickle puts up to 1,000 items after a mark.
_RUN_BYTES = 9000
# Files of one sample each repeat a small pickle, and checking it takes longer than loading it.
_SMALL_BYTES = 1024
_recently_passed = collections.deque[bytes](maxlen=8)


def _describe(opcode: pickletools.OpcodeInfo) -> tuple[str, int, bool, int, int]:
    """Return its kind, its argument's size, whether it pops to a mark, and its pops and pushes."""
    kinds = {"PUT": "PUT", "MEMOIZE": "PUT", "GET": "GET", "TUPLE": "TUPLE", "FROZENSET": "TUPLE"}
    kind = next((kind for part, kind in kinds.items() if part in opcode.name), opcode.name)
    marked = pickletools.markobject in opcode.stack_before
    pops = [*opcode.stack_before, pickletools.markobject].index(pickletools.markobject)
    return kind, opcode.arg.n if opcode.arg else 0, marked, pops, len(opcode.stack_after)


_OPCODES = {opcode.code.encode("latin-1"): _describe(opcode) for opcode in pickletools.opcodes}


def check_opcodes(file: BinaryIO) -> int:
    """Refuse the next pickle if it is past a limit, and return where it ends."""
    start, head = file.tell(), file.read(_SMALL_BYTES)
    for passed in tuple(_recently_passed):
        if head.startswith(passed):
            return start + len(passed)
    file.seek(start)
    if (end := _follow_stack(file)) - start <= len(head):
        _recently_passed.append(head[: end - start])
    return end


def _follow_stack(file: BinaryIO) -> int:
    read, size, place = file.read, whole_file(file).size, file.tell()
    stack: list[tuple[int, int]] = []
    marks: list[int] = []
    memo: dict[int, tuple[int, int]] = {}
    frame_end = objects = 0
    while (code := read(1)) in _OPCODES:
        kind, width, marked, pops, pushes = _OPCODES[code]
        start, is_text = place, width == pickletools.UP_TO_NEWLINE
        if width >= 0:
            argument = read(width)
        elif is_text:
            argument = file.readline() + (file.readline() if kind in ("GLOBAL", "INST") else b"")
            width = len(argument)
        else:
            length = int.from_bytes(read(_PREFIXES[width]), "little")
            argument, width = read(min(length, 255)), _PREFIXES[width] + length
            if length > 255:
                file.seek(min(place + 1 + width, size))
        place += 1 + width
        # The unpickler would lose its place at the end of a wrong frame.
        if place > size or start < frame_end < place:
            break
        if kind == "PUT" or kind == "GET":
            index = int(argument) if is_text else int.from_bytes(argument, "little")
            if index > max(size, 255):
                raise FileProblemError(
                    f"is damaged: it numbers an object {index:,}, and the limit is the pickle's "
                    f"size, {size:,} bytes. Copy or save it again"
                )
            if kind == "PUT":
                memo[index if width else len(memo)] = stack[-1]
            else:
                stack.append(memo[index])
                objects += stack[-1][0]
        elif kind == "MARK":
            marks.append(len(stack))
        elif code in b"GKMJ" and marks and len(stack) == marks[-1] + 8:
            # Many items after a mark are a list, and taking its numbers at once keeps that fast.
            stack.append(_LEAF)
            ahead = read(min(frame_end - place, _RUN_BYTES) if frame_end > place else _RUN_BYTES)
            if run := _NUMBERS.match(ahead):
                stack += [_LEAF] * (run.end() // 9 if run[1] else len(_INTEGER.findall(run[0])))
                place += run.end()
            file.seek(place)
        elif kind == "STOP":
            limits.check_expansion(limits.OBJECT_BYTES * objects, size, "repeating values")
            return place
        elif kind == "FRAME":
            earlier_end, frame_end = frame_end, place + int.from_bytes(argument, "little")
            if earlier_end > start or frame_end > size:
                break
        elif width > 18 and argument.startswith(b"joblib.numpy_pickle"):
            # What follows is no pickle, as joblib writes raw arrays between the opcodes.
            raise JoblibError
        else:
            first = (marks.pop() if marked else len(stack)) - pops
            if first < (marks[-1] if marks else 0):
                break
            result = stack[first] if first < len(stack) else _LEAF
            if kind == "TUPLE":
                counts, levels = zip(*stack[first:], (1, 0), strict=True)
                result = sum(counts), max(levels) + 1
                limits.check_nesting(result[1])
            stack[first:] = [result] * pushes
            objects += result[0]
    raise damaged("a pickle ends too early, or has bytes that are no opcode")
