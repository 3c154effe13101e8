"""Tables of text with no header. The oracle is pandas, with `header=None`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from oracles import assert_holds, quietly

import featurestore as fst
from featurestore._cli import main

TABLES = {
    "ids.txt": "P69905\nP68871\nQ9Y6K9\n",
    "ids.csv": "scan_1\nscan_2\nscan_10\n",
    "hashes.csv": "d41d8cd98f00b204\n0cc175b9c0f1b6a8\n92eb5ffee6ae2fec\n",
    "classes.txt": "tench\ngoldfish\nshark\n",
    "paths.csv": "3f.pt,cat\nx7c.pt,dog\n00.pt,dog\n",
    "sentences.tsv": "spam\tYou have won a big prize\nham\tSee you at the station\n",
}


def by_pandas(name, **options):
    options = {"sep": "\t" if name.endswith(".tsv") else ",", "header": None} | options
    return dict(pd.read_csv(name, **options).rename(columns=str).items())


@pytest.mark.parametrize("name", TABLES)
def test_a_first_row_of_text_is_not_taken_for_a_header(name, path):
    Path(name).write_text(TABLES[name])
    with pytest.raises(fst.SourceError, match=r"header=True.*header=False"):
        fst.write(path, name)
    assert_holds(quietly(fst.table(name, header=True)), by_pandas(name, header=0))
    assert_holds(quietly(fst.table(name, header=False)), by_pandas(name))


@pytest.mark.parametrize(
    "text",
    [
        "id\nP69905\nP68871\n",
        "path,label\na.pt,cat\nb.pt,dog\n",
        "sentence1,sentence2\nIt is cold out here,It is not at all warm\n",
        "gene1,gene2\nTP53,MDM2\nBRCA1,BARD1\n",
        "patient,icd10\nann,E11\n",
        "f1,count\ng2,3\nh4,5\n",
        "Sepal.Length,Species\n5.1,setosa\n",
    ],
)
def test_a_plain_header_needs_no_option(text):
    Path("t.csv").write_text(text)
    assert_holds(quietly("t.csv"), by_pandas("t.csv", header=0))


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text,
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: f"```csv\n{text}```\n",
        lambda text: "sep=|\n" + text.replace(",", "|"),
        lambda text: "\ufeff\n" + text.replace("\n", ",,\r\n\r\n"),
    ],
)
def test_columns_are_called_by_their_numbers(form):
    Path("t.csv").write_text(form("5.5,3.5,1.25,setosa\n7.0,3.25,4.5,virginica\n"))
    with pytest.raises(fst.SourceError, match="header=False"):
        quietly("t.csv")
    expected = {"x": [[5.5, 3.5, 1.25], [7, 3.25, 4.5]], "y": ["setosa", "virginica"]}
    for features in ("*", range(3), ["0", "1", "2"]):
        source = fst.table("t.csv", header=False, columns={"y": 3}, gather={"x": features})
        assert_holds(quietly(source), expected)


def test_a_matrix_with_its_labels_in_a_column(rng):
    rows = np.column_stack([np.arange(9, -1, -1), rng.integers(10, 256, (10, 30))])
    np.savetxt("t.csv", rows, "%d", ",")
    options = {"columns": {"y": 0}, "gather": {"x": "*"}}
    expected = {"x": rows[:, 1:], "y": rows[:, 0]}
    assert_holds(quietly(fst.table("t.csv", header=False, **options)), expected)
    # The last row has a 0, and is no header for that.
    with pytest.raises(fst.SourceError, match="header=False"):
        quietly(fst.table("t.csv", **options))
    assert (
        "--no-header"
        in CliRunner().invoke(main, ["import", "c.zarr", "t.csv", "--text", "0"]).output
    )
    arguments = "import c.zarr t.csv --no-header --columns y=0 --gather x=*"
    assert CliRunner().invoke(main, arguments.split()).exit_code == 0
    assert_holds(fst.open("c.zarr"), expected)


def test_a_first_row_with_many_zeros_is_no_header():
    Path("t.csv").write_text("9,0,0,5\n2,0,7,0\n")
    with pytest.raises(fst.SourceError, match="header=False"):
        quietly(fst.table("t.csv", columns={"y": 0}, gather={"x": "*"}))


def test_a_list_of_files_with_their_labels(x):
    for row in range(3):
        np.save(f"{row}.npy", x[row])
    Path("train.txt").write_text("2.npy 0\n0.npy 1\n1.npy 0\n")
    source = fst.table("train.txt", header=False, separator=" ", files={"x": 0}, columns={"y": 1})
    assert_holds(quietly(source), {"x": x[[2, 0, 1]], "y": [0, 1, 0]})


def test_lines_beside_an_array(x):
    lines = ['"Come in, do.', "0", "It is cold; sit.", 'Down," he said.']
    Path("lines.txt").write_text("\n".join(lines))
    own = fst.table("lines.txt", header=False, separator="\t", quoting=False)
    assert_holds(quietly({"x": x[:4], "text": own}), {"x": x[:4], "text": lines})


def test_gaps_and_rows_that_equal_the_columns_numbers():
    Path("t.csv").write_text(",\n0,1\n2,\n")
    assert_holds(quietly(fst.table("t.csv", header=False, optional=[0, 1])), by_pandas("t.csv"))
    Path("t.csv").write_text("a,\nb,c\n")
    store = quietly(fst.table("t.csv", header=False, optional=1))
    assert_holds(store, {"0": ["a", "b"], "1": ["", "c"]})


@pytest.mark.parametrize(
    ("text", "options", "oracle"),
    [
        ("the\n,\nof\n", {}, {"sep": "\t"}),
        ("It is cold\nCome in, do\nSit down\n", {}, {"sep": "\t"}),
        ("Patient 1\nPatient 2\n", {}, {}),
        ("img1,0\nimg2,1\n", {}, {}),
        ("001\n002\n100\n", {}, {"dtype": str}),
        ("007,1\n008,0\n", {}, {"dtype": {0: str}}),
        ("a\t10,20,30,40\nb\t11,21,31,41\n", {}, {"sep": "\t"}),
        ("a\tA dog, running\nb\tA cat, asleep\n", {}, {"sep": "\t"}),
        ("1,5;a\n2,5;b\n", {}, {"sep": ";", "decimal": ","}),
        ("a;1,5\nb;2,5\n", {"columns": [0, 1]}, {"sep": ";", "decimal": ","}),
        ("1,5\n2,25\n", {"decimal": ",", "columns": [0]}, {"sep": ";", "decimal": ","}),
        (" 1  0.5\n12 10.5\n", {"columns": [0, 1]}, {"sep": r"\s+"}),
        ("1\n2\n3\nX\n", {"text": [0]}, {}),
        ("a,u,\n" * 300 + "c,w,z\n", {"optional": [2]}, {"keep_default_na": False}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_the_separator_and_the_types(text, options, oracle):
    Path("t.txt").write_text(text)
    store = quietly(fst.table("t.txt", header=False, **options))
    assert_holds(store, by_pandas("t.txt", **oracle))


@pytest.mark.parametrize(
    ("text", "options", "advice"),
    [
        ("a.pt 0\nb.pt 1\n", {"columns": [0, 1]}, "separator=' '"),
        ("1\n2\n3\nX\n", {}, r"text=\[0\]"),
        ("a,u,\n" * 300 + "c,w,z\n", {}, r"optional=\[2\]"),
        ("Irises\n5.1,setosa\n7.0,virginica\n", {}, "a title"),
    ],
    ids=["spaces", "word", "late column", "title"],
)
def test_a_refusal_names_the_option(text, options, advice):
    Path("t.txt").write_text(text)
    with pytest.raises(fst.SourceError, match=advice):
        quietly(fst.table("t.txt", header=False, **options))


def test_vectors_keep_their_padded_ids_and_take_options_in_any_case():
    Path("t.txt").write_text("007 0.5 1.5\n100 2.5 3.5\n")
    expected = {"x": [[0.5, 1.5], [2.5, 3.5]], "word": ["007", "100"]}
    assert_holds(quietly("t.txt"), expected)
    source = fst.table("t.txt", header=False, columns={"x": "X", "word": "Word"})
    assert_holds(quietly(source), expected)
    Path("t.txt").write_text("09 0.5\n10 1.5\n")
    assert_holds(quietly("t.txt"), {"x": [[9, 0.5], [10, 1.5]]})
    np.savetxt("t.txt", [[7, 8], [100, 9]], "%03d")
    assert_holds(quietly("t.txt"), {"x": [[7, 8], [100, 9]]})


def test_headers_that_are_no_rows():
    Path("t.csv").write_text(",Sales,Sales\ncountry,2019,2020\na,1,2\nb,3,4\n")
    source = fst.table("t.csv", columns=["2019", "2020"])
    assert_holds(quietly(source), {"2019": [1, 3], "2020": [2, 4]})
    Path("t.csv").write_text("2021,12\nid,400,410\na,1,2\nb,3,4\n")
    assert_holds(quietly(fst.table("t.csv", columns=["400"])), {"400": [1, 3]})
    Path("t.tsv").write_text("#id\tPC1\tPC2\t\na\t1.5\t2.5\t\nb\t3.5\t4.5\t\n")
    assert_holds(quietly("t.tsv"), by_pandas("t.tsv", header=0, usecols=range(3)))


def test_rows_that_r_saved_with_their_names(path):
    Path("t.csv").write_text('"a","b"\n"ant","u","v"\n"bee","w","z"\n')
    with pytest.raises(fst.SourceError, match="give the first column a name"):
        fst.write(path, "t.csv")
    assert quietly(fst.table("t.csv", header=True)).columns == ("ant", "u", "v")
    Path("t.csv").write_text('"a","b"\n"1",0.5,0.25\n"2",1.5,0.75\n')
    with pytest.raises(fst.SourceError, match=r"write\.table"):
        fst.write(path, "t.csv")
    Path("t.tsv").write_text(numbers := "a\tb\nr1\t1\t2\nr2\t3\t4\n")
    with pytest.raises(fst.SourceError, match=r"write\.table"):
        fst.write(path, "t.tsv")
    Path("t.tsv").write_text("\t" + numbers)
    assert_holds(fst.write(path, "t.tsv"), {"index": ["r1", "r2"], "a": [1, 3], "b": [2, 4]})


@pytest.mark.parametrize("first", ["0.5,#DIV/0!,2", "#DIV/0!,0.5,2"])
def test_a_spreadsheets_error_in_the_first_row_of_a_matrix(first):
    Path("t.csv").write_text(f"{first}\n1.5,2.5,3\n4.5,1.5,0\n")
    with pytest.raises(fst.SourceError, match=r"line 1.*'#DIV/0!'|'#DIV/0!'.*line 1"):
        quietly("t.csv")


def test_words_and_numbers_between_commas_may_be_a_table():
    Path("t.csv").write_text("ant,0.5,2\nbee,1.5,3\n")
    with pytest.raises(fst.SourceError, match="header=False"):
        quietly("t.csv")
    expected = {"x": [[0.5, 2], [1.5, 3]], "word": ["ant", "bee"]}
    assert_holds(quietly(fst.table("t.csv", header=False)), expected)


def test_a_row_that_is_wider_than_the_first():
    Path("t.csv").write_text("a,b\nc,d,e\n")
    with pytest.raises(fst.SourceError, match="3 cells on line 2, but its first row has 2"):
        quietly(fst.table("t.csv", header=False))
