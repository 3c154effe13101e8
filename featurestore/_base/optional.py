"""Optional dependencies."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any

from featurestore._errors import MissingDependencyError


def require(module: str, purpose: str, *, package: str | None = None) -> Any:
    """Import an optional module, or say how to install it."""
    top = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or top).partition(".")[0] != top:
            raise
        raise MissingDependencyError(
            f"{purpose} needs {top}, which is not installed. Add it with: "
            f"pip install {package or top}"
        ) from error
    # A compiled library that does not load raises one of these. xgboost's is a ValueError.
    except (ImportError, OSError, ValueError) as error:
        if sys.platform == "darwin" and "libomp" in str(error):
            cause = "OpenMP is missing. Add it with: brew install libomp"
        else:
            cause = f"{str(error).strip():.300}".partition("\n")[0]
        raise MissingDependencyError(
            f"{purpose} needs {top}, which is installed but does not load: {cause}"
        ) from error


def is_installed(library: str) -> bool:
    with contextlib.suppress(ImportError, ValueError):
        return importlib.util.find_spec(library) is not None
    return sys.modules.get(library) is not None


def on_first_use(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return the `__getattr__` of an adapter, given the module of each of its names.

    Completion looks at every attribute of `fst`, which must not import the adapters' libraries.
    """
    library = package.rpartition(".")[2]
    if not is_installed(library):
        require(library, f"fst.{library}")

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        require(library, f"fst.{library}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return get


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a class of a heavy library without importing it: no import, no instances."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)
