"""The C kernel. All else about the package is in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# The stable ABI of Python 3.11, so one build serves every later version too. Free-threaded Python
# has none.
STABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")

KERNEL = Extension(
    "featurestore._format._kernel",
    sources=sorted(glob("featurestore/_format/c/*.c")),
    depends=["featurestore/_format/c/kernel.h"],
    py_limited_api=STABLE,
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE else [],
    extra_compile_args=["-std=c11", "-O3", "-g0", "-fvisibility=hidden"],
    # Where it cannot be built the install goes on, and NumPy does the work.
    optional=True,
)

setup(ext_modules=[KERNEL], options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE else {})
