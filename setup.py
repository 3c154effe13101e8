"""The C kernel. All else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

KERNEL = Extension(
    "featurestore._format._kernel",
    sources=sorted(glob("featurestore/_format/c/*.c")),
    depends=["featurestore/_format/c/kernel.h"],
    # The stable ABI of Python 3.11, so one build serves every later version too.
    py_limited_api=True,
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-std=c11", "-O3", "-g0", "-fvisibility=hidden"],
    # Where it cannot be built the install goes on, and NumPy does the work.
    optional=True,
)

setup(ext_modules=[KERNEL], options={"bdist_wheel": {"py_limited_api": "cp311"}})
