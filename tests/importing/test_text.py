"""Quotes, files of vectors, and tables with a column for each feature."""

import csv
import os
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from oracles import assert_holds, assert_same

import featurestore as fst
from featurestore._cli import main
from featurestore._sources.resolve import resolve
from featurestore._sources.tables import dialect
from featurestore._write.options import WriteOptions


def read(name, content, **options):
    Path(name).write_bytes(content.encode())
    store = fst.write("t.zarr", fst.table(name, **options) if options else name, mode="w")
    return {column: store[column][:].tolist() for column in store.columns}


@pytest.mark.parametrize("separator", "\t|,")
@pytest.mark.parametrize(
    "sentences",
    [
        ['"Come in.', "It is cold.", 'Sit down."', "He sat."],
        ['"Come in" she said.', "He sat."],
        ['"Come in.', "He sat."],
    ],
)
def test_quotes_that_are_part_of_the_text(sentences, separator):
    paths = [f"{number}.mp3" for number in range(len(sentences))]
    rows = [("path", "sentence"), *zip(paths, sentences, strict=True)]
    text = "".join(separator.join(row) + "\n" for row in rows)
    with pytest.raises(fst.SourceError, match=r"line 2\b.*quoting=False"):
        read("t.tsv", text)
    assert read("t.tsv", text, quoting=False) == {"path": paths, "sentence": sentences}


def test_quotes_that_one_cell_has_as_text_and_another_around_it():
    text = 'id\tsentence\na\t"Come in."\nb\tHe said "no".\n'
    with pytest.raises(fst.SourceError, match=r"line 2.*line 3.*quoting=False.*quoting=True"):
        read("t.tsv", text)
    assert read("t.tsv", text, quoting=True)["sentence"] == ["Come in.", 'He said "no".']


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_quotes_as_a_csv_writer_puts_them(separator, quoting):
    texts = ["two\nlines", 'say "hi"', "one\ntwo, three", "a\tb; c", '"', "long " * 40_000 + "end"]
    frame = pd.DataFrame({"id": list("abcdef"), "text": texts})
    content = frame.to_csv(sep=separator, quoting=quoting, index=False)
    assert read("t.csv", content) == frame.to_dict("list")


WORDS = ["the", ",", '"', "#", "2.5", "nan", ". . .", "no\u00a0break", "\x85", "ant"]


@pytest.mark.parametrize("name", ["v.txt", "v.vec"])
@pytest.mark.parametrize(("head", "end"), [("", "\n"), ("10 3\n", " \n"), ("\ufeff", "\r\n")])
def test_word_vectors(name, head, end, rng):
    x = rng.normal(size=(10, 3)).round(4)
    lines = [f"{word} {' '.join(map(str, row))}{end}" for word, row in zip(WORDS, x, strict=True)]
    assert read(name, head + "".join(lines)) == {"x": x.tolist(), "word": WORDS}


def test_word_vectors_in_other_forms():
    expected = {"x": [[0.5, -1.25], [2, 3]], "word": ["ant", "bee"]}
    assert read("v.tsv", "ant\t0.5\t-1.25\nbee\t2\t3\n") == expected
    assert read("v.txt", "ant\t0.5 -1.25\nbee\t2 3\n") == expected
    assert read("v.txt", "2 2\n17 0.5 -1.25\n4 2 3\n") == expected | {"word": ["17", "4"]}
    assert read("v.txt", "ant 0.5 -1.25\nbee 2 3", columns={"id": "word"}) == {"id": ["ant", "bee"]}
    named = "word a b\nant 0.5 -1.25\nbee 2 3\n"
    with pytest.raises(fst.SourceError, match="separator=' '"):
        read("v.txt", named)
    assert read("v.txt", named, separator=" ")["b"] == [-1.25, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3 2\nant 0.5 1\nbee 2 3\n", "counts 3 words, and it has 2"),
        ("ant 0.5 1\nbee 2 3\ncat 4", "no value in column '2' on line 3"),
        ("ant 0.5 1\nbee 2 3\ncat 4 5 6", "4 cells on line 3"),
        ("0.5 1\n2 3\n4 5e", "'5e' in column '1' on line 3"),
        ("9007199254740993 0.5\n2 3\n", "line 1, which would be rounded"),
    ],
)
def test_a_bad_vector_is_named(text, message):
    with pytest.raises(fst.SourceError, match=message):
        read("v.txt", text)


@pytest.mark.parametrize("name", ["m.txt", "m.csv"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delimiter": ","},
        {"delimiter": "\t", "fmt": "%.3f"},
        {"header": "a comment\nof two lines", "footer": "end", "fmt": "%10.3f"},
    ],
)
def test_matrices_from_savetxt(name, options, rng, path):
    x = rng.normal(size=(50, 3))
    x[7, 1], x[9, 0] = np.nan, -np.inf
    np.savetxt(name, x, **options)
    expected = np.loadtxt(name, delimiter=options.get("delimiter"))
    assert_holds(fst.write(path, name, memory="16KB"), {"x": expected})


def test_integers_labels_and_several_files_from_savetxt(path, x, y):
    x = x[:, 0]
    np.savetxt("y.txt", y, "%d")
    np.savetxt("x0.txt", x[:1])
    np.savetxt("x1.txt", x[1:])
    store = fst.write(path, {"x": "x*.txt", "y": "y.txt"})
    assert_holds(store, {"x": x, "y": y})
    assert store["y"].dtype == np.int64
    assert read("m.txt", "3 2\n4 5\n") == {"x": [[3, 2], [4, 5]]}


@pytest.mark.parametrize(
    "text",
    [
        '"0.5","-1.25","0"\n"2","NA","0"\n',
        "sep=;\n0,5;-1,25;0\n2;nan;0\n",
        "Features,\n\n,\n0.5,\u22121.25,0\n\uff12,n/a,0\n",
        "```csv\n0.5,-1.25,0\n2,nan,0\n```\n",
    ],
)
def test_a_matrix_as_people_save_it(text):
    assert_same(np.array(read("m.csv", text)["x"]), [[0.5, -1.25, 0], [2, np.nan, 0]])


def test_what_may_surround_a_table():
    assert read("t.csv", "```csv\na,b\nu,1\n```\n") == {"a": ["u"], "b": [1]}
    with pytest.raises(fst.SourceError, match="NUL character on line 2"):
        read("t.csv", "a,b\nsome long\0 text,1\n")


def test_numbers_that_may_be_a_header():
    text = "2019,2020\n1,2\n"
    with pytest.raises(fst.SourceError, match=r"header=True.*header=False"):
        read("t.csv", text)
    assert read("t.csv", text, header=True) == {"2019": [1], "2020": [2]}
    assert read("t.csv", text, header=False) == {"x": [[2019, 2020], [1, 2]]}
    assert read("t.csv", "0,1\n0.5,2\n") == {"0": [0.5], "1": [2]}


@pytest.mark.parametrize(
    "text",
    [
        "room\nRoom 101\nRoom 102\n",
        'tags\n"3,7,1"\n"2,9,4"\n',
        "box\n0.5 0.25\n1.5 2\n",
        "id,box\na,0.5 1.5 2\nb,1 2 3\n",
    ],
)
def test_tables_whose_cells_look_like_vectors(text):
    assert read("t.csv", text) == pd.read_csv("t.csv").to_dict("list")


def test_a_line_or_a_quote_with_no_end(monkeypatch):
    monkeypatch.setattr(dialect, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(fst.SourceError, match="limit of 100 characters"):
        read("t.csv", "a,b\n" + "1" * 200)
    with pytest.raises(fst.SourceError, match="never closed"):
        read("t.csv", 'a,b\n1,"' + "line\n" * 50 + '"\n')


def parsed(source):
    (batch,) = resolve(source).batches(0, WriteOptions.check())
    return {name: np.asarray(rows).tolist() for name, rows in batch.items()}


@pytest.mark.parametrize("separator", ",;\t|")
def test_any_text_that_the_csv_module_quotes_is_read_back(separator):
    chance = random.Random(separator)
    for _ in range(60):
        cells = [
            "".join(chance.choices('ab ,;\t|"\n\r#é', k=chance.randint(1, 6))) for _ in range(8)
        ]
        with open("t.csv", "w", encoding="utf-8", newline="") as file:
            rows = [("left", "right"), *zip(cells[:4], cells[4:], strict=True)]
            csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(rows)
        source = fst.table("t.csv", quoting=True, text=["left", "right"])
        assert parsed(source) == {"left": cells[:4], "right": cells[4:]}


FUZZED = {
    "a.csv": "id,f0,f1,s,v\n" + '007,0.5,1,"a,\nb",[1 2]\n8,-2e3,4,c,"[3, 4]"\n' * 2,
    "a.vec": "3 2\nant 0.5 -1.25\n# 1e3 nan\nb c 2 3\n",
    "a.txt": "# note\n0.5 1 -2\n3 4.5 1e-3\n6 7 8\n9 10 11\n",
    "m.csv": "Title\n0,5;1;-2\n3;4,5;NA\n6;7;8\n",
}
SPLICED = [
    *'"\0\n\r\t ,;|#[]().-e09a\xa0',
    "9" * 19,
    "9" * 5000,
    "1e999",
    "...",
    "",
    "NA",
    "[" * 2000,
]


@pytest.mark.parametrize("name", FUZZED)
def test_damaged_text_is_read_whole_or_refused_by_name(name):
    text, chance, outcomes = FUZZED[name], random.Random(name), []
    Path(name).write_text(text, "utf-8")
    rows = len(next(iter(parsed(name).values())))
    for _ in range(int(os.environ.get("FEATURESTORE_FUZZ", "150"))):
        at = chance.randrange(len(text))
        changed = text[:at] + chance.choice(SPLICED) + text[at + chance.randrange(2) :]
        Path(name).write_bytes(changed.encode())
        gather = {"x": "f*"} if name == "a.csv" and chance.random() < 0.5 else None
        try:
            with warnings.catch_warnings(action="ignore"):
                columns = parsed(fst.table(name, gather=gather))
        except fst.SourceError as error:
            # An exception that the parser did not mean to raise is named in the message.
            assert name in str(error) and "Error: " not in str(error), changed
            outcomes.append(False)
        else:
            (length,) = set(map(len, columns.values()))
            assert abs(length - rows) <= 1, changed
            outcomes.append(True)
    assert 0.2 < np.mean(outcomes) < 0.9


def saved(frame, kind):
    if kind in ("csv", "parquet"):
        getattr(frame, f"to_{kind}")(f"t.{kind}", index=False)
        return f"t.{kind}"
    return pa.Table.from_pandas(frame) if kind == "arrow" else frame


KINDS = ["csv", "parquet", "frame", "arrow"]


@pytest.mark.parametrize("kind", KINDS)
def test_gather(kind, path, rng):
    x = rng.normal(size=(30, 3))
    frame = pd.DataFrame({"f10": x[:, 0], "y": np.arange(30), "f2": x[:, 1], "f3": x[:, 2]})
    frame = frame.assign(f4=np.arange(30), f5=np.arange(30) > 9, file="a")
    x = frame[["f10", "f2", "f3", "f4", "f5"]].to_numpy(float)
    table = saved(frame, kind)

    def write(**options):
        return fst.write(path, fst.table(table, **options), mode="w", memory="16KB")

    assert_holds(write(gather={"x": "f[0-9]*"}), {"x": x, "y": frame["y"], "file": ["a"] * 30})
    assert_holds(write(gather={"x": ["f3", "f10"]}, columns=[]), {"x": x[:, [2, 0]]})
    store = write(gather={"x": "F*", "n": ["y", "f4"]}, columns={"id": "file"})
    assert_holds(store, {"x": x, "n": frame[["y", "f4"]], "id": ["a"] * 30})
    assert store["n"].dtype == np.int64
    for gather, message in (
        ({"x": "f*"}, "(a number|'a') in column 'file'"),
        ({"x": "g*"}, "no column that matches 'g"),
        ({"y": "f?"}, "column 'y' of its own"),
    ):
        with pytest.raises(fst.SourceError, match=message):
            write(gather=gather)


@pytest.mark.parametrize("kind", KINDS)
def test_gaps_and_long_integers_among_gathered_columns(kind, path):
    frame = pd.DataFrame({"a": [0.5, None], "b": pd.array([None, 1], "Int64"), "c": 2**53 + 1})
    table = saved(frame, kind)
    with pytest.raises(fst.SourceError, match=r"no value in column '[ab]'.*optional="):
        fst.write(path, fst.table(table, gather={"x": "[ab]"}))
    store = fst.write(path, fst.table(table, gather={"x": "[ab]"}, optional="x"))
    assert_same(store["x"][:], [[0.5, np.nan], [np.nan, 1]])
    with pytest.raises(fst.SourceError, match="9007199254740993"):
        fst.write("b.zarr", fst.table(table, gather={"x": "[ac]"}, optional=["a", "b"]))


def test_gathered_numbers_as_spreadsheets_and_pandas_write_them():
    gather = {"x": "*"}
    assert read("t.csv", "a;b\n1;2\n0,5;1,234\n", gather=gather) == {"x": [[1, 2], [0.5, 1.234]]}
    with pytest.raises(fst.SourceError, match=r"line 2.*decimal="):
        read("t.csv", "a;b\n1.234;2\n", gather=gather)
    assert read("t.csv", "a;b\n1.234;2\n", gather=gather, decimal=",") == {"x": [[1234, 2]]}
    found = read("t.csv", pd.DataFrame([[0, 1], [0, 0]], [7, 8]).to_csv(), gather=gather)
    assert found == {"x": [[0, 1], [0, 0]], "index": [7, 8]}


@pytest.mark.parametrize("kind", ["csv", "frame", "parquet"])
def test_more_features_than_a_store_has_columns(kind, path):
    x = np.arange(3 * 5000).reshape(3, 5000) / 4
    table = saved(pd.DataFrame(x).add_prefix("f"), kind)
    with pytest.raises(fst.SchemaError, match=r"5,000.*4,096.*gather=\{'x': 'f\*'\}"):
        fst.write(path, table)
    assert_holds(fst.write(path, fst.table(table, gather={"x": "f*"})), {"x": x})


def test_features_are_aligned_by_name_across_appends(path):
    first, second = pd.DataFrame({"a": [1.0], "b": [2.0]}), pd.DataFrame({"b": [4.0], "a": [3.0]})
    second.to_csv("t.csv", index=False)
    with warnings.catch_warnings(action="error"):
        with fst.writer(path) as writer:
            writer.append(x=first)
            writer.append(x=second)
            writer.append(x=np.array([[3.0, 4.0]]))
        with fst.writer(path, mode="a") as writer:
            writer.append(x=pa.Table.from_pandas(second))
        fst.write(path, {"x": second}, mode="a")
        store = fst.write(path, fst.table("t.csv", gather={"x": "*"}), mode="a")
    assert store["x"][:].tolist() == [[1, 2]] + [[3, 4]] * 5
    assert store.attrs == {}
    for other in (second.rename(columns={"a": "c"}), first.add_prefix("new_")):
        with pytest.raises(fst.SchemaError, match="has the feature 'a'"):
            fst.write(path, {"x": other}, mode="a")
    numbered = pd.DataFrame([[1, 2]])
    store = fst.write("b.zarr", iter([{"x": numbered}, {"x": numbered[[1, 0]]}]))
    assert store["x"][:].tolist() == [[1, 2], [1, 2]]


def test_the_command_has_the_options_too():
    Path("t.tsv").write_text('f0\tf1\ts\n1\t2\t"a\n3\t4\tb"\n')
    np.savez("a.npz", ant=np.ones(2), bee=np.zeros(2))
    Path("m.csv").write_text("1,2\n3,4\n")
    pd.DataFrame({"v": [1, 2], "y": [5, 6]}).to_parquet("d", partition_cols=["y"])
    Path("lr=0.1").mkdir()
    for part in (2, 10):
        np.savetxt(f"lr=0.1/{part}.csv", [[part, 0.5]], delimiter=",")
    Path("pair.pkl").write_bytes(pickle.dumps((np.zeros(2), np.arange(2))))
    parts = {"x": [[2, 0.5], [10, 0.5]]}
    gathered = {"x": [[1, 2], [3, 4]], "s": ['"a', 'b"']}
    for arguments, columns in (
        ("t.tsv --gather f* --no-quoting", gathered),
        ("t.tsv --gather x=f0 --gather x=f1 --no-quoting", gathered),
        ("a.npz --entries rows --keep-types", {"x": [[1, 1], [0, 0]], "id": ["ant", "bee"]}),
        ("m.csv --no-header", {"x": [[1, 2], [3, 4]]}),
        ("m.csv --no-header --footer", {"x": [[1, 2]]}),
        ("lr=0.1/*.csv", parts),
        ("lr=0.1/10.csv lr=0.1/2.csv", parts),
        ("x=lr=0.1/*.csv", parts),
        ("pair.pkl --key -1", {"x": [0, 1]}),
        ("d", {"v": [1, 2], "y": [5, 6]}),
    ):
        result = CliRunner().invoke(main, ["import", "a.zarr", *arguments.split(), "--mode", "w"])
        assert result.exit_code == 0, result.output
        assert_holds(fst.open("a.zarr"), columns)
    assert "--quoting" in CliRunner().invoke(main, ["import", "b.zarr", "t.tsv"]).output
