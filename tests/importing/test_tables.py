import csv
import json
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import assert_holds, assert_same

import featurestore as fst
from featurestore._sources import formats

CLEAN = "path,id,label,weight,n\n0.pt,007,NA,0.5,1\n1.pt,8,née,1.25,2\nsub/2.pt,010,None,-3e2,30\n"
EXPECTED = {
    "path": ["0.pt", "1.pt", "sub/2.pt"],
    "id": ["007", "8", "010"],
    "label": ["NA", "née", "None"],
    "weight": [0.5, 1.25, -300],
    "n": [1, 2, 30],
}
FILES = {"x": "path"}


@pytest.fixture
def rows(x):
    os.makedirs("data/sub")
    for name, row in zip(EXPECTED["path"], x, strict=False):
        torch.save(torch.tensor(row), f"data/{name}")
    return x[:3]


def read(content, **options):
    Path("t.csv").write_bytes(content.encode())
    store = fst.write("t.zarr", fst.table("t.csv", **options), mode="w")
    return {name: store[name][:].tolist() for name in store.columns}


SPELLINGS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace("0.5", "0,5").replace("1.25", "1,25"),
    "separator hint": "sep=|\n" + CLEAN.replace(",", "|"),
    "title": "Labels, final\nExported today,,,,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "\n".join('"' + line.replace(",", '", "') + '"' for line in CLEAN.splitlines()),
    "excel text": CLEAN.replace("007", '="007"'),
    "repeated header": CLEAN.replace("\n1.pt", "\npath,id,label,weight,n\n1.pt"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_tables_as_people_save_them(spelling, rows, path):
    Path("data/labels.csv").write_bytes(SPELLINGS[spelling].encode())
    store = fst.write(path, fst.table("data/labels.csv", files=FILES), memory="4KB")
    assert_holds(store, {"x": rows, **EXPECTED})
    assert (store["n"].dtype, store["weight"].dtype) == (np.int64, np.float64)
    assert read(SPELLINGS[spelling]) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named_and_not_guessed(encoding, path):
    Path("t.csv").write_bytes(CLEAN.encode(encoding))
    with pytest.raises(fst.SourceError, match=f"encoding='{encoding}'"):
        fst.write(path, "t.csv")
    assert_holds(fst.write(path, fst.table("t.csv", encoding=encoding)), EXPECTED)


def test_windows_paths_and_names_in_another_case(rows, path):
    Path("t.csv").write_text(CLEAN.replace("sub/", "sub\\").replace("path,", "File Path,"))
    source = fst.table("t.csv", files={"x": "file_path"}, root="data", columns={"y": "LABEL"})
    assert_holds(fst.write(path, source), {"x": rows, "y": EXPECTED["label"]})


@pytest.mark.parametrize("kind", ["frame", "parquet", "indexed", "pandas csv"])
def test_other_kinds_of_table(kind, rows, path):
    table, expected = pd.DataFrame(EXPECTED, index=[5, 3, 9]), {"x": rows, **EXPECTED}
    table["label"] = table["label"].astype("category")
    if kind == "parquet":
        table.to_parquet(table := "t.parquet")
    elif kind == "indexed":
        table = table.set_index("id").assign(path=list(map(Path, EXPECTED["path"])))
    elif kind == "pandas csv":
        table.to_csv(table := "t.csv")
        expected["index"] = [5, 3, 9]
    assert_holds(
        fst.write(path, fst.table(table, files=FILES, root="data"), memory="4KB"), expected
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1 -2 +3", [1, -2, 3]),
        ("1 2 007", ["1", "2", "007"]),
        ("1 NA 0", [1, np.nan, 0]),
        ("1 #N/A <NA> None", [1, np.nan, np.nan, np.nan]),
        ("True NA False", [1, np.nan, 0]),
        ("EU NA 1", ["EU", "NA", "1"]),
        ("007 NA 8", ["007", "NA", "8"]),
        ("9007199254740993 NA", ["9007199254740993", "NA"]),
        ("-9223372036854775808 9223372036854775807", [-(2**63), 2**63 - 1]),
        ("nan inf null", ["nan", "inf", "null"]),
        ("1 2 2.5", [1, 2, 2.5]),
        ("0.5 NA inf", [0.5, np.nan, np.inf]),
        ("TRUE false True", [True, False, True]),
        ("9007199254740993 1", [9007199254740993, 1]),
        ("9007199254740993 1.5", ["9007199254740993", "1.5"]),
        ("99999999999999999999 1", ["99999999999999999999", "1"]),
        ("1_000 ١٢", ["1_000", "١٢"]),
        ("12e3456 5e1 ab12", ["12e3456", "5e1", "ab12"]),
        ("\u22121.5 \uff12", [-1.5, 2]),
        ("1'000 2", [1000, 2]),
        ("1.5 a b", ["1.5", "a", "b"]),
    ],
)
def test_a_column_is_numbers_only_if_that_loses_nothing(cells, expected):
    found = read("v\n" + cells.replace(" ", "\n"))["v"]
    assert_same(np.array(found), expected)
    assert type(found[0]) is type(np.array(expected).tolist()[0])


def test_ambiguous_numbers_are_not_guessed():
    for text in ('v,w\n"1,234",a\n', "v;w\n1.234;a\n", "v;w\n1,234;a\n"):
        with pytest.raises(fst.SourceError, match=r"column 'v' on line 2.*decimal="):
            read(text)
    assert read("v;w\n1.234;a\n", decimal=",")["v"] == [1234]
    assert read("v;w\n1.234;a\n", decimal=".")["v"] == [1.234]
    assert read('v,w\n"1,234",a\n', text="v")["v"] == ["1,234"]
    assert read("v;w\n1.234,5;a\n")["v"] == [1234.5]
    assert read('v,w\n"1,234.5",a\n')["v"] == [1234.5]
    with pytest.raises(fst.SourceError, match=r"'#DIV/0!' in column 'v' on line 3.*text="):
        read("v\n0.5\n#DIV/0!\n1.5\n")


def test_spaces_inside_quotes_are_data():
    tokens = [" the", "the", "the ", " ", "\t", "a\n"]
    for separator in ",\t;":
        frame = pd.DataFrame({"token": tokens, "n": range(6)})
        text = frame.to_csv(index=False, sep=separator, quoting=csv.QUOTE_NONNUMERIC)
        assert read(text) == frame.to_dict("list")
    assert read('a,b\n " x " , y \n') == {"a": [" x "], "b": ["y"]}


@pytest.mark.parametrize("last", ["Total,3", "grand total:,3", ",Sum", "Mean,1.5", "TOTAL,3\n,\n"])
def test_a_last_row_of_totals(last):
    text = f"a,b\nu,1\nv,2\n{last}\n"
    with pytest.raises(fst.SourceError, match=r"totals: line 4.*footer=True.*footer=False"):
        read(text)
    assert read(text, footer=True) == {"a": ["u", "v"], "b": [1, 2]}
    assert len(read(text, footer=False, optional="a")["b"]) == 3


def test_a_total_under_words_and_their_numbers():
    with pytest.raises(fst.SourceError, match="footer=True"):
        read("u,1,2\nv,3,4\nTotal,4,6\n", header=False)
    assert read("the 0.5 1\ntotal 2 3\n")["word"] == ["the", "total"]


def test_a_label_that_other_rows_have_is_no_total():
    assert read("a,b\nsum,1\nmax,2\nsum,3\n")["b"] == [1, 2, 3]


@pytest.mark.parametrize(
    "spell",
    [
        np.ndarray.tolist,
        np.asarray,
        list,
        repr,
        torch.tensor,
        lambda row: tuple(row.tolist()),
        lambda row: json.dumps(row.tolist(), separators=",:"),
    ],
)
@pytest.mark.parametrize("shape", [(2,), (40,), (2, 3)], ids=str)
def test_vectors_in_cells(spell, shape, rng):
    x = rng.integers(-99, 99, (3, *shape)).astype(np.float32) / 4
    cells = [str(spell(row)) for row in x]
    text = pd.DataFrame({"x": cells, "y": list("abc")}).to_csv(index=False)
    assert read(text) == {"x": x.tolist(), "y": list("abc")}
    assert read(text, text="x")["x"] == cells


def test_lists_in_cells_that_are_ragged_cut_short_or_no_vectors(path):
    pd.DataFrame({"x": [[1, 2], [], None, [3]], "y": 0}).to_csv("t.csv", index=False)
    source = fst.table("t.csv", optional="x")
    with pytest.raises(fst.SourceError, match=r"ragged=\['x'\]"):
        fst.write(path, source)
    store = fst.write(path, source, ragged="x")
    assert (store["x"].dtype, store["x"].lengths.tolist()) == (np.int64, [2, 0, 0, 1])
    for row in (np.arange(2000), np.ones((2000, 2)), torch.ones(2000)):
        with pytest.raises(fst.SourceError, match=r"line 2.*cut short.*text=\['x'\]"):
            read(pd.DataFrame({"x": [str(row)] * 2}).to_csv(index=False))
    with pytest.raises(fst.SourceError, match=r"'failed' in column 'x' on line 3"):
        read("x,y\n[1 2],0\nfailed,0\n[3 4],0\n")
    for cells in (["['a']", "['b']"], ["(0, 1]", "(1, 2]"], ["[007]", "[008]"], ["[]", "[...]"]):
        assert read(pd.DataFrame({"x": cells, "y": 0}).to_csv(index=False))["x"] == cells


def test_a_label_with_a_no_break_space():
    text = "y;n\nsea lion;1\xa0200,5\nsea\xa0lion;3,5\n"
    expected = {"y": ["sea lion", "sea\xa0lion"], "n": [1200.5, 3.5]}
    with pytest.warns(UserWarning, match=r"no-break space.*text=\['y'\]"):
        assert read(text) == expected
    assert read(text, text="y") == expected


def test_several_files_of_text_are_read_end_to_end(path):
    Path("a.csv").write_text("id,v\nant,0.5\n")
    Path("b.csv").write_text("v,id\n2,bee\n")
    assert_holds(fst.write(path, "*.csv"), {"id": ["ant", "bee"], "v": [0.5, 2]})


def test_a_table_with_no_header_or_no_rows():
    with pytest.raises(fst.SourceError, match="no header"):
        read("a,cat\nb,dog\nc,cat\n")
    assert read("path,y\n") == {"path": [], "y": []}
    with pytest.raises(fst.SourceError, match="has no rows"):
        read("path,y\n", files=FILES)


@pytest.mark.parametrize("values", [4, 300_000])
def test_files_are_read_in_parallel(values, path, monkeypatch):
    for number in range(40):
        np.save(f"{number}.npy", np.full(values, number, np.float32))
    records, both, waited = formats.records, threading.Barrier(2, timeout=30), set()

    def meeting(name, *rest):
        # Two threads must each be inside a file at once.
        if len(waited) < 2:
            waited.add(threading.get_ident())
            both.wait()
        return records(name, *rest)

    monkeypatch.setattr(formats, "records", meeting)
    table = pd.DataFrame({"path": [f"{number}.npy" for number in range(40)]})
    assert fst.write(path, fst.table(table, files=FILES))["x"][:, 0].tolist() == list(range(40))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.pt", "9.pt", r"9\.pt \(named on line 5 of .*t\.csv\) does not exist"),
        ("1.pt", "", "no value in column 'path' on line 5"),
        ("née", " ", r"no value in column 'label' on line 5.*optional=\['label'\]"),
        ("née", "a,b", "6 cells on line 5"),
        ("née", '"née', "line 5 on: a quote is never closed"),
        (",-3e2,30\n", "", "no value in column 'weight' on line 6"),
        ("path,", "file,", "no column 'path'. Its columns are 'file', 'id'"),
        (",n\n", ",id\n", "2 columns called 'id'"),
        (",n\n", ",\n", "line 3, in a column with no name"),
        ("path,id,label,weight,n\n", "", "no header"),
    ],
)
def test_a_bad_line_is_named(old, new, message, rows, path):
    text = "\n" + CLEAN.replace(",NA,", ',"two\nlines",').replace(old, new)
    Path("t.csv").write_text(text, "utf-8")
    with pytest.raises(fst.SourceError, match=message):
        fst.write(path, fst.table("t.csv", files=FILES, root="data"))
    assert not path.exists()


def test_a_bad_sample_names_its_line(rows, path):
    Path("data/t.csv").write_text(CLEAN, "utf-8")
    source = fst.table("data/t.csv", files=FILES)
    Path("data/1.pt").write_bytes(Path("data/1.pt").read_bytes()[:-9])
    with pytest.raises(fst.SourceError, match=r"1\.pt \(named on line 3 .* is cut short"):
        fst.write(path, source)
    with open("data/1.pt", "wb") as file:
        np.save(file, rows[1])
        np.save(file, rows[1])
    with pytest.raises(fst.SourceError, match=r"line 3 .* several records"):
        fst.write(path, source)


@pytest.mark.parametrize("kind", ["frame", "csv", "parquet"])
def test_gaps_are_errors_unless_they_are_allowed(kind, path):
    table = pd.DataFrame({"id": ["a", "b"], "note": ["x", None], "n": pd.array([None, 2], "Int64")})
    if kind != "frame":
        getattr(table, f"to_{kind}")(table := f"t.{kind}", index=False)
    for allowed, refused in (("n", "note"), ("note", "n")):
        with pytest.raises(fst.SourceError, match=f"no value in column '{refused}'"):
            fst.write(path, fst.table(table, optional=allowed))
    store = fst.write(path, fst.table(table, optional=["n", "note"]))
    assert_holds(store, {"id": ["a", "b"], "note": ["x", ""], "n": [np.nan, 2]})


@pytest.mark.parametrize("kind", ["frame", "parquet"])
def test_gaps_among_long_integers_and_dates(kind, path):
    ids, days = pd.array([2**53 + 1, None], "Int64"), pd.to_datetime([None, "2024-01-02"])
    table = pd.DataFrame({"id": ids, "day": days, "v": [0.5, np.nan]})
    if kind == "parquet":
        table.to_parquet(table := "t.parquet")
    with pytest.raises(fst.SourceError, match=r"column 'id'.*text=\['id'\]"):
        fst.write(path, fst.table(table, columns="id", optional="id"))
    store = fst.write(path, fst.table(table, optional=["id", "day", "v"], text=["id", "v"]))
    assert store["id"][:].tolist() == ["9007199254740993", ""]
    assert store["v"][:].tolist() == ["0.5", ""]
    assert [day[:10] for day in store["day"][:]] == ["", "2024-01-02"]


def test_a_gap_in_a_table_of_one_column_is_a_row():
    text = pd.DataFrame({"v": [0.5, None, 1.5]}).to_csv(index=False)
    with pytest.raises(fst.SourceError, match="no value in column 'v' on line 3"):
        read(text)
    assert_same(np.array(read(text, optional="v")["v"]), pd.read_csv("t.csv")["v"])


def test_ragged_files_and_two_columns_of_files(path, clips):
    for number, clip in enumerate(clips):
        torch.save({"frames": torch.tensor(clip), "rate": 16}, f"{number}.pt")
    names = [f"{number}.pt" for number in range(10)]
    table = pd.DataFrame({"x": names, "other": names[::-1]})
    source = fst.table(table, files={"x": "x", "z": "other"}, key="frames", columns=[])
    assert_holds(fst.write(path, source, ragged=["x", "z"]), {"x": clips, "z": clips[::-1]})


def test_a_table_joins_by_key(path):
    fst.write(path, {"id": ["010", "007", "8"]})
    Path("t.csv").write_text(CLEAN, "utf-8")
    assert fst.add_columns(path, "t.csv", on="id")["n"][:].tolist() == [30, 1, 2]


def test_folders(path, x):
    names = ["007/2.pt", "007/10.PT", "NA/deep/1.pt", "cat/a.pt"]
    for name, row in zip([*names, "loose.pt", ".hidden/1.pt", "cat/._a.pt"], x, strict=False):
        Path("acts", name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(torch.tensor(row), f"acts/{name}")
    Path("acts/cat/notes.txt").write_text("not a sample")
    Path("acts/cat/loop").symlink_to("..")
    expected = {"x": x[:4], "y": ["007", "007", "NA", "cat"], "id": names}
    assert_holds(fst.write(path, fst.folders("acts/", pattern="*.pt")), expected)
    assert_holds(fst.write("b.zarr", fst.folders(Path("acts"))), expected)
    with pytest.raises(fst.SourceError, match=r"matches \*\.npy"):
        fst.write("c.zarr", fst.folders("acts", pattern="*.npy"))
