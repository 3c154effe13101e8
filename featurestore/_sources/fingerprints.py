"""The fingerprint by which an import recognises its earlier run."""

import hashlib
import json
from typing import Any

# Raise this whenever the same call on the same files would store other values. A store from before
# is then refused, and is neither continued nor returned as finished.
_VERSION = 1


def import_fingerprint(kind: str, **state: Any) -> str:
    """Hash a source's state, which holds only JSON's types, so that no class's name enters it.

    The order of a dict's keys does not count. Where it matters, pass a list of its items.
    """
    document = json.dumps({"version": _VERSION, "kind": kind, "state": state}, sort_keys=True)
    return hashlib.sha256(document.encode()).hexdigest()
