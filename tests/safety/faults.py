"""Stopping a writer at a chosen system call: by a kill, an I/O error or Ctrl-C."""

import contextlib
import errno
import linecache
import os
import random
import secrets
import signal
import sys
import traceback

import pytest

from featurestore._read.chunks import cache
from featurestore._storage import files

_CHANGES = ("writev", "ftruncate", "fsync", "mkdir", "replace", "link", "unlink", "rmdir")


@contextlib.contextmanager
def intercepted(hook, *, exchange=True):
    """Send every call that changes the disk through `hook(name, call, args)`.

    The functions of `os` itself are replaced, so calls that other libraries make count too. fsync
    does nothing, as only a power cut could tell. Without `exchange`, folders cannot be exchanged.
    """

    def wrap(name, function):
        return lambda *args, **keywords: hook(name, lambda: function(*args, **keywords), args)

    real_open = os.open

    def opened(path, flags, *args, **keywords):
        call = wrap("create", real_open) if flags & os.O_CREAT else real_open
        return call(path, flags, *args, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        for name in _CHANGES:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        patch.setattr(os, "open", opened)
        swap = wrap("exchange", files.exchange) if exchange else lambda first, second: False
        patch.setattr(files, "exchange", swap)
        yield


def unhindered(name, call, args):
    return call()


class AtCall:
    """A hook that hands call number `step` to `fault`, and if `lasting`, all later calls too."""

    def __init__(self, step, fault, lasting=False):
        self.step, self.fault, self.lasting, self.calls = step, fault, lasting, 0

    def __call__(self, name, call, args):
        number, self.calls = self.calls, self.calls + 1
        if number == self.step or (self.lasting and number > self.step):
            return self.fault(name, call, args)
        return call()


def _tear(name, args):
    if name == "writev":
        data = b"".join(args[1])
        os.write(args[0], data[: len(data) // 2])


def kill(name, call, args):
    _tear(name, args)
    os.kill(os.getpid(), signal.SIGKILL)


def fail(code):
    def fault(name, call, args):
        _tear(name, args)
        raise OSError(code, os.strerror(code))

    return fault


def fill_disk(name, call, args):
    """A full disk still lets files be deleted."""
    return call() if name in ("unlink", "rmdir") else fail(errno.ENOSPC)(name, call, args)


def ctrl_c(name, call, args):
    """Python raises KeyboardInterrupt once the system call has returned."""
    with contextlib.suppress(OSError):
        result = call()
        if name == "create":
            os.close(result)
    raise KeyboardInterrupt


@contextlib.contextmanager
def at_line(number, action):
    """Call `action` before the package's line number `number`. Yields a list of one count."""
    package, count = os.path.dirname(os.path.dirname(files.__file__)), [0]

    def trace(frame, event, argument):
        if event == "call":
            return trace if frame.f_code.co_filename.startswith(package) else None
        # `with lock:` is traced again just before the release, where Python handles no signal.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip()
        if event == "line" and text not in ("with lock:", "with self._lock:"):
            count[0] += 1
            if count[0] == number:
                action()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(before)


@contextlib.contextmanager
def repeatable_ids(seed=0):
    """Make a run write the same bytes each time."""
    source = random.Random(seed)
    # Other jobs have had the same ids, which are all that the cache of chunks tells stores by.
    cache.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(secrets, "token_bytes", source.randbytes)
        patch.setattr(secrets, "randbits", source.getrandbits)
        yield


def start(work):
    """Run `work` in a forked process, and return its id."""
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)


def was_killed(pid):
    """Wait for a process, which must either succeed or die of SIGKILL."""
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), f"the child ended with status {code}"
    return code != 0


def drop_privileges():
    """Become a user whom permissions bind. Call it in a child."""
    if os.geteuid() == 0:
        os.setgid(65534)
        os.setuid(65534)


def in_child(work):
    assert not was_killed(start(work))
