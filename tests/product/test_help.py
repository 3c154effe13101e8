"""What `help`, `?` and Tab show."""

import inspect
import re
import subprocess
import sys

import pytest

import featurestore as fst
from featurestore._base.optional import is_installed
from featurestore._explore.plots.accessor import Plots


def public_functions():
    modules = [fst, fst.sklearn, fst.torch, fst.xgboost]
    modules += [fst.fastai] if is_installed("fastai") else []
    found = [getattr(module, name) for module in modules for name in module.__all__]
    for kind in (fst.Store, fst.Column, fst.Writer, Plots):
        found += [value for name, value in vars(kind).items() if not name.startswith("_")]
    return [*filter(inspect.isfunction, found), fst.torch.Dataset]


@pytest.mark.parametrize("function", public_functions(), ids=lambda each: each.__qualname__)
def test_every_option_stands_in_its_signature_and_its_docstring(function):
    parameters, text = inspect.signature(function).parameters.values(), inspect.getdoc(function)
    # These are columns, and fastai's own options.
    if function.__name__ not in ("append", "dataloaders"):
        assert not [each for each in parameters if each.kind == each.VAR_KEYWORD]
    for name in (each.name for each in parameters if each.kind == each.KEYWORD_ONLY):
        assert re.search(rf"`{name}[`=]|^(\w+, )*{name}(, \w+)*$", text, re.M), name


def test_help_and_completion_import_no_heavy_library():
    code = """
import pydoc, sys
sys.modules["fastai"] = sys.modules["xgboost"] = None
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("import featurestore as fst")
def tab(text):
    with provisionalcompleter():
        return {each.text for each in shell.Completer.completions(text, len(text))}
assert {"write", "sklearn", "torch"} <= tab("fst.")
assert '`"w"` replaces' in pydoc.render_doc("featurestore")
assert not {"torch", "sklearn", "pandas"} & set(sys.modules)
assert "probe" in tab("fst.sklearn.")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
