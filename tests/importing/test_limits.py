"""Files that are hostile or damaged, and a machine that runs out of something."""

import builtins
import errno
import glob
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_holds
from PIL import Image

import featurestore as fst
from featurestore._sources import paths
from featurestore._sources.formats import unpickle

pytest.importorskip("resource")


def repeated(kind, levels=12):
    node = kind([0])
    for _ in range(levels):
        node = kind([node] * 10)
    return node


def save_bombs():
    Path("key.pkl").write_bytes(b"\x80\x02})" + b"\x85" * 10**6 + b"K\x01s.")
    Path("small.pkl").write_bytes(b"\x80\x02})" + b"\x85" * 1000 + b"K\x01s.")
    Path("doubled.pkl").write_bytes(b"\x80\x02})" + b"q\x00h\x00\x86" * 60 + b"K\x01s.")
    Path("dup.pkl").write_bytes(b"\x80\x02})" + b"2\x86" * 60 + b"K\x01s.")
    Path("built.pkl").write_bytes(b"\x80\x02})" + b"\x85Nb" * 10**6 + b"K\x01s.")
    Path("deep.pkl").write_bytes(b"\x80\x02" + b"]" * 10**5 + b"a" * (10**5 - 1) + b".")
    torch.save([torch.zeros(10**5)] * 10**5, "tensors.pt")
    Path("memo.pkl").write_bytes(b"\x80\x02]r" + (10**8).to_bytes(4, "little") + b".")
    Path("lists.pkl").write_bytes(pickle.dumps(repeated(list)))
    tuples = pickle.dumps(repeated(tuple), 2)[2:-1]
    Path("hash.pkl").write_bytes(b"\x80\x02}" + tuples + b"K\x01s.")
    Path("call.pkl").write_bytes(b"\x80\x02cnumpy\ndtype\n" + tuples + b"\x85R.")
    Path("arrays.pkl").write_bytes(pickle.dumps([np.zeros(10**4)] * 10**5))
    loop = []
    loop.append(loop)
    Path("loop.pkl").write_bytes(pickle.dumps(loop))
    torch.save(torch.zeros(1).expand(2**50), "expand.pt")
    torch.save(torch.zeros(1).expand(2**50), "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(repeated(list), "lists.pt")
    np.save("empty.npy", np.empty((2**50, 0)))
    with h5py.File("unwritten.h5", "w") as file:
        file.create_dataset("x", (2**50,), "f4", chunks=(1024,))
    zarr.create_array("unwritten.zarr", shape=(2**50,), dtype="f4", chunks=(1024,))
    for name, shape in (("long", (2**40, 4)), ("wide", (4, 2**40))):
        scipy.sparse.save_npz(f"{name}.npz", scipy.sparse.coo_array(shape))


# Each file in turn, with a cap on memory. A crash or a hang shows as a missing line.
REFUSING = """
import resource, sys
import featurestore as fst
import h5py, scipy.sparse, zarr

with open("/proc/self/statm") as file:
    used = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for name in sys.argv[1:]:
    try:
        fst.write("store", name)
    except fst.SourceError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_tiny_files_that_expand_without_bound_are_refused():
    save_bombs()
    names = sorted(os.listdir())
    run = subprocess.run([sys.executable, "-c", REFUSING, *names], capture_output=True, check=False)
    assert run.returncode == 0, run.stderr.decode()
    for name, line in zip(names, run.stdout.decode().splitlines(), strict=True):
        assert name in line
        assert "limit" in line
    assert not os.path.exists("store")


def test_repeats_within_the_limits_are_imported(path):
    torch.save({"y": torch.tensor(3).expand(5000), "text": ["long " * 200] * 5000}, "a.pt")
    assert len(fst.write(path, "a.pt")) == 5000


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
)


@settings(max_examples=100)
@given(PLAIN, st.integers(0, 5))
def test_our_unpickler_gives_what_pickle_does(value, protocol):
    value = [
        value,
        value,
        [n / 7 for n in range(9000)],
        [*range(200, 70000, 31)],
        {(1, "a"): frozenset([2])},
    ]
    file = io.BytesIO(pickle.dumps(value, protocol) + b"G")
    assert unpickle.load(file, unpickle.NAMES) == value
    assert file.read() == b"G"


def test_a_pickle_from_python_2(path):
    """Protocol 0 has an array's bytes as a quoted string."""
    Path("a.pkl").write_bytes(
        b"cnumpy.core.multiarray\n_reconstruct\np0\n(cnumpy\nndarray\np1\n(I0\ntp2\nS'b'\np3\ntp4\n"
        b"Rp5\n(I1\n(I2\ntp6\ncnumpy\ndtype\np7\n(S'u1'\np8\nI0\nI1\ntp9\nRp10\n(I3\nS'|'\np11\n"
        b"NNNI-1\nI-1\nI0\ntp12\nbI00\nS'\\xff\\x01'\np13\ntp14\nb."
    )
    assert_holds(fst.write(path, "a.pkl"), {"x": [255, 1]})


X = np.arange(24, dtype=np.float32).reshape(6, 4)


# Imports each file with fewer and fewer descriptors to spare.
STARVED = """
import errno, os, resource, sys
import featurestore as fst

for name in sys.argv[1:]:
    fst.write("warm", name, mode="w")
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
for name in sys.argv[1:]:
    for spare in range(4):
        held = []
        try:
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            for _ in range(spare):
                os.close(held.pop())
        try:
            assert len(fst.write("store", name, mode="w")) == 6
        except OSError as error:
            assert isinstance(error, fst.FeatureStoreError), (name, spare, error)
            assert error.errno == errno.EMFILE and "damaged" not in str(error), (name, spare, error)
        else:
            assert spare
        for descriptor in held:
            os.close(descriptor)
"""


@pytest.mark.damages_store
def test_a_lack_of_descriptors_is_not_blamed_on_the_files():
    frame = pd.DataFrame({"v": range(6), "y": list("aaabbb")})
    frame.to_csv("a.csv")
    frame.to_parquet("a.parquet")
    frame.to_parquet("parts", partition_cols=["y"])
    np.save("a.npy", X)
    zarr.create_array("a.zarr", data=X)
    with h5py.File("a.h5", "w") as file, h5py.File("link.h5", "w") as link:
        file["x"], link["x"] = X, h5py.ExternalLink("a.h5", "x")
    names = ["a.csv", "a.parquet", "parts", "a.h5", "link.h5", "a.zarr", "*.npy", "parts/**/*"]
    run = subprocess.run([sys.executable, "-c", STARVED, *names], capture_output=True, check=False)
    assert run.returncode == 0, run.stderr.decode()


@pytest.mark.parametrize(
    "fault", [OSError(errno.EIO, ""), OSError(errno.ESTALE, ""), MemoryError()]
)
def test_other_faults_of_the_machine(fault, path, monkeypatch):
    Path("t.csv").write_text("a\n1\n")
    real = open

    def failing(name, *arguments, **options):
        if str(name).endswith("t.csv"):
            raise fault
        return real(name, *arguments, **options)

    monkeypatch.setattr(builtins, "open", failing)
    with pytest.raises(type(fault), match=r"t\.csv") as caught:
        fst.write(path, "t.csv")
    assert isinstance(caught.value, fst.FeatureStoreError)
    assert not isinstance(caught.value, fst.SourceError)


@pytest.mark.parametrize(
    "pattern",
    ["*", "*/*.pt", "**", "**/*.pt", "a/**/[bc]?.pt", ".*", "**/.*", "*/b/../*.pt", "a/**/b/**/*"],
)
def test_globs_match_what_the_standard_library_matches(pattern):
    for name in (
        "1.pt",
        ".2.pt",
        "a/b1.pt",
        "a/b/c1.pt",
        "a/b/b/d.pt",
        "a/.h/b2.pt",
        "a/.e",
        "c/x",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    for own in (pattern, os.path.abspath(".") + os.sep + pattern):
        expected = {paths.absolute(p) for p in glob.glob(own, recursive=True) if os.path.isfile(p)}
        assert set(paths.expand(own)) == expected


def test_a_glob_passes_a_loop_of_links_once():
    os.mkdir("a")
    Path("a/1.pt").touch()
    Path("a/loop").symlink_to("..")
    assert paths.expand("**/*.pt") == [os.path.abspath("a/1.pt")]


@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "tiff", "webp", "bmp"])
def test_an_image_is_not_called_damaged(suffix, path):
    os.makedirs("pets/cat")
    Image.new("RGB", (4, 4)).save(name := f"pets/cat/a.{suffix}")
    table = fst.table(pd.DataFrame({"path": [name]}), files={"x": "path"})
    for source in (name, fst.table(name), table, fst.folders("pets")):
        with pytest.raises(fst.SourceError, match=r"image.*Dataset.*extract") as caught:
            fst.write(path, source)
        assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (pd.DataFrame.to_feather, "pyarrow.dataset"),
        (lambda frame, name: frame.to_json(name, orient="records", lines=True), "open_json"),
        (lambda frame, name: Path(name).write_bytes(b"RIFF\0\0\0\0WAVEfmt "), "sound"),
    ],
)
def test_other_sound_files_are_named_for_what_they_are(save, message, path):
    save(pd.DataFrame({"v": [1]}), "a.data")
    for source in ("a.data", fst.table("a.data")):
        with pytest.raises(fst.SourceError, match=message):
            fst.write(path, source)
