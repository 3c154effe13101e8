"""Files that are hostile or damaged, and a machine that runs out of something."""

import builtins
import errno
import glob
import io
import os
import pickle
import pickletools
import random
import subprocess
import sys
import warnings
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.sparse
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_holds
from PIL import Image

import featurestore as fst
from featurestore._sources import paths
from featurestore._sources.formats import limits, skim, text, unpickle
from featurestore._sources.resolve import resolve
from featurestore._write.options import WriteOptions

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


def test_a_line_with_no_end(monkeypatch, path):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 100)
    Path("t.csv").write_text("a,b\n" + "1" * 200)
    with pytest.raises(fst.SourceError, match="limit of 100 characters"):
        fst.write(path, "t.csv")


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
    value = [value, value, [n / 7 for n in range(1500)], {(1, "a"): frozenset([2])}]
    file = io.BytesIO(pickle.dumps(value, protocol) + b"G")
    assert unpickle.Unpickler(file, unpickle.NAMES).load() == value
    assert file.read() == b"G"


@settings(max_examples=100)
@given(PLAIN, st.integers(2, 5), st.integers(0, 20))
def test_a_skim_finds_the_instructions_that_pickletools_does(value, protocol, repeats):
    late = [str(n) for n in range(300 * (repeats == 20))]
    data = pickle.dumps([value, late, late[-1:], *[[]] * repeats], protocol)
    gets = [number for code, number, _ in pickletools.genops(data) if "GET" in code.name]
    file = io.BytesIO(data + b"j\xff\xff\0\0.")
    assert skim.referenced(file) == {*range(256), *gets}
    if skim.take_if_harmless(file) is None:
        assert file.tell() == 0
    else:
        assert (file.tell(), len(gets) <= 14) == (len(data), True)
        file.seek(0)
        assert unpickle.Unpickler(file, unpickle.NAMES).load() == pickle.loads(data)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_sample_in_a_pt_file_is_not_unpickled_in_python(zipped, path, x, monkeypatch):
    sample = {"x": torch.tensor(x), "y": torch.tensor(3), "name": "h.j"}
    torch.save(sample, "a.pt", _use_new_zipfile_serialization=zipped)
    monkeypatch.delattr(unpickle.Unpickler, "_interpret")
    assert_holds(
        fst.write(path, fst.files("a.pt", stack=True)), {"x": x[None], "y": [3], "name": ["h.j"]}
    )


X = np.arange(24, dtype=np.float32).reshape(6, 4)


def save_pickle(name, protocol):
    record = {"x": X, "t": torch.tensor(X), "y": [0.5] * 6, "s": np.array(list("abcdef"), object)}
    Path(name).write_bytes(pickle.dumps(6, protocol) + pickle.dumps(record, protocol))


def save_unchecked_pt(name):
    """With no checksums, so that damage reaches the unpickler."""
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"x": torch.tensor(X).T.contiguous().T, "y": list(range(6))}, name)
    finally:
        torch.serialization.set_crc32_options(True)


FUZZED = {
    "a.npy": lambda name: np.save(name, np.asfortranarray(X)),
    "a.npz": lambda name: np.savez_compressed(name, x=X, y=np.arange(6)),
    "sparse.npz": lambda name: scipy.sparse.save_npz(name, scipy.sparse.csr_array(X), False),
    "a.pt": save_unchecked_pt,
    "old.pt": lambda name: torch.save(torch.tensor(X), name, _use_new_zipfile_serialization=False),
    "0.pkl": lambda name: save_pickle(name, 0),
    "5.pkl": lambda name: save_pickle(name, 5),
    "a.safetensors": lambda name: safetensors.numpy.save_file({"x": X, "y": X[:, 0].copy()}, name),
    "a.csv": lambda name: Path(name).write_text('id,f0,f1,s\n007,0.5,1,"a,\nb"\n8,-2e3,4,c\n' * 2),
    "a.vec": lambda name: Path(name).write_text("3 2\nant 0.5 -1.25\n# 1e3 nan\nb c 2 3\n"),
    "a.txt": lambda name: np.savetxt(name, X, "%g", header="note"),
}
EXTREMES = [
    b"\0",
    b"\xff",
    b"\x7f",
    b"\xff" * 4,
    b"\0" * 4,
    b"9" * 19,
    b"-",
    b'"',
    b"\n",
    b",",
    b" ",
]


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        new = chance.choice([chance.randbytes(1), chance.choice(EXTREMES), data[other:][:16], b""])
        data[at : at + chance.choice([len(new), len(new), len(new), 0, 1])] = new
    return data


@pytest.mark.parametrize("name", FUZZED)
def test_damage_gives_rows_or_an_error_that_names_the_file(name, monkeypatch):
    """Set FEATURESTORE_FUZZ to a larger number of files for a longer run."""
    monkeypatch.setattr(limits, "FREE_BYTES", 1 << 20)
    FUZZED[name](name)
    data, chance = Path(name).read_bytes(), random.Random(name)
    options, refused = WriteOptions.check({"progress": False}), 0
    for _ in range(int(os.environ.get("FEATURESTORE_FUZZ", "150"))):
        Path(name).write_bytes(mutated(data, chance))
        gather = name == "a.csv" and chance.random() < 0.5
        try:
            with warnings.catch_warnings(action="ignore"):
                source = resolve(fst.table(name, gather={"x": "f*"}) if gather else name)
                batches = list(source.batches(0, options))
        except fst.SourceError as error:
            refused += 1
            assert name in str(error)
            # Our parsers of text know every way in which it can be wrong.
            assert "Error: " not in str(error) or not name.endswith((".csv", ".vec", ".txt"))
        else:
            assert all(len({len(rows) for rows in batch.values()}) == 1 for batch in batches)
            assert sum(len(rows) for batch in batches for rows in batch.values()) < 1 << 20
    assert refused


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
