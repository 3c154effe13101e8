"""`storage_options`, split into the part that may be pickled and the secrets, which may not.

No object holds a secret. Each process keeps them in a keyring, and objects hold a ticket to it.
Child processes inherit the keyring, and a dask cluster is sent the entries that its tasks need.
"""

import contextlib
import functools
import hmac
import json
import multiprocessing
import os
import pickle
import sys
import time
import traceback
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from featurestore._storage.base import shown_url

# Options that choose a server, or a way to talk to it. Any other may be a secret.
_PUBLIC_GROUPS = {"client_kwargs", "config_kwargs", "s3"}
_PUBLIC_OPTIONS = {
    *("endpoint_url", "region_name", "host", "port", "account_name", "account_host", "project"),
    *("anon", "endpoint", "profile", "requester_pays", "version_aware", "use_ssl", "verify"),
    *("addressing_style", "signature_version", "request_checksum_calculation"),
}
# How long a dask task waits for secrets that were sent at the same time as it was.
_TRANSIT_SECONDS = 10
# Random, so that a ticket cannot be used to test guesses at a password.
_TICKET_KEY = os.urandom(32)

_keyring: dict[str, dict[str, Any]] = {}
# The ticket of the last open of each URL with the same public options.
_last_opened: dict[tuple[str, str], str] = {}
_sent_to_cluster: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class StorageOptions:
    """The options for one URL. `public` is JSON, and `ticket` is None if that is all of them."""

    location: str
    public: str = field(repr=False)
    ticket: str | None = field(repr=False)
    in_transit: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, location: str, options: Mapping[str, Any]) -> Self:
        import cloudpickle

        options = _copied(options)
        public = json.dumps(_public(options), sort_keys=True)
        if _public(options) == options:
            return cls(location, public, None)
        # An object's repr may hide the very secret in which two of them differ.
        text = json.dumps(options, default=id, skipkeys=True)
        ticket = hmac.new(_TICKET_KEY, text.encode(), "sha256").hexdigest()[:32]
        _keyring.setdefault(ticket, options)
        # Options such as an open session cannot be pickled, and serve only here and in forks.
        with contextlib.suppress(Exception):
            _inherited()[ticket] = cloudpickle.dumps(options)
        _last_opened[location, public] = ticket
        return cls(location, public, ticket)

    def __getstate__(self) -> dict[str, Any]:
        ticket = self._known_ticket()
        is_sent = ticket in _inherited() and _send_to_cluster(str(ticket))
        return vars(self) | {
            "ticket": ticket or self.ticket,
            "in_transit": self.in_transit | is_sent,
        }

    def resolve(self) -> tuple[str | None, dict[str, Any]]:
        """Return a ticket and all options; or None and the public ones, with no secrets at hand."""
        if self.in_transit and self._known_ticket() is None:
            _await_arrival(self.ticket)
        if (ticket := self._known_ticket()) is None:
            return None, json.loads(self.public)
        if ticket not in _keyring:
            _keyring[ticket] = pickle.loads(_inherited()[ticket])
        return ticket, _keyring[ticket]

    def secrets(self) -> Iterator[str]:
        """Yield the texts that no message may show."""
        return _hidden_texts(self.resolve()[1], json.loads(self.public))

    @property
    def advice(self) -> str:
        """What to do about a failed request if this process lacks the secrets; otherwise empty."""
        if self.ticket is None or self._known_ticket() is not None:
            return ""
        return (
            "This Store was unpickled, and a pickle leaves out the secrets in storage_options. "
            f"Call fst.open({self.location!r}, storage_options=...) in this process with the same "
            "options, and this Store uses them too. Start a pool of processes after that call."
        )

    def _known_ticket(self) -> str | None:
        if self.ticket is None or self.ticket in _keyring or self.ticket in _inherited():
            return self.ticket
        return _last_opened.get((self.location, self.public))


def _copied(options: Mapping[str, Any]) -> dict[str, Any]:
    """The caller may change a nested dict, such as `client_kwargs`, for its next store."""
    return {k: _copied(value) if type(value) is dict else value for k, value in options.items()}


def _public(options: Mapping[str, Any]) -> dict[str, Any]:
    public: dict[str, Any] = {}
    for name, value in options.items():
        if name in _PUBLIC_GROUPS and isinstance(value, Mapping):
            public[name] = _public(value)
        elif name in _PUBLIC_OPTIONS and isinstance(value, str | int | None):
            public[name] = shown_url(value).rpartition("@")[2] if isinstance(value, str) else value
    return public


def _hidden_texts(options: Mapping[str, Any], public: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _hidden_texts(value, public.get(name, {}))
        elif isinstance(value, str) and value.strip() and value != public.get(name):
            yield value.strip()


def _inherited() -> dict[Any, bytes]:
    """Return the pickled options by ticket, where `multiprocessing` keeps its own `authkey`.

    Every child process gets a copy as it starts, by any method. A pool's tasks are pickled later.
    """
    process: Any = multiprocessing.current_process()
    return process._config.setdefault("featurestore", {})  # type: ignore[no-any-return]


def _send_to_cluster(ticket: str) -> bool:
    """If a dask client is what pickles, send the secrets to its workers, present and future.

    Only the call stack tells which client that is. The default one may be another cluster's.
    """
    if (distributed := sys.modules.get("distributed.client")) is None:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    owners = (
        frame.f_locals.get("self") for frame in frames if frame.f_globals is vars(distributed)
    )
    if (client := next((o for o in owners if isinstance(o, distributed.Client)), None)) is None:
        return False
    if ticket not in (sent := _sent_to_cluster.setdefault(client, set())):
        sent.add(ticket)
        # Without waiting, since this may be the thread of the client's event loop.
        receive = functools.partial(_receive, ticket, _inherited()[ticket])
        client.loop.add_callback(client.register_worker_callbacks, receive)
    return True


def _receive(ticket: str, pickled: bytes) -> None:
    _inherited()[ticket] = pickled


@functools.cache
def _await_arrival(ticket: str) -> None:
    deadline = time.monotonic() + _TRANSIT_SECONDS
    while ticket not in _inherited() and time.monotonic() < deadline:
        time.sleep(0.01)
