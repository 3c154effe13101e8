"""Lines and cells of a text file that look like clutter, and may be data."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import assert_holds

import featurestore as fst
from featurestore._ingest.resolve import resolve

NAN = np.nan


def quietly(source):
    with warnings.catch_warnings(action="error"):
        return fst.write("t.zarr", source, mode="w")


@pytest.mark.parametrize("kind", ["one-hot", "sorted one-hot", "ranks"])
def test_rows_that_equal_a_header_of_numbers(kind, rng):
    x = {
        "one-hot": np.eye(2, dtype=int)[rng.integers(0, 2, 500)],
        "sorted one-hot": np.repeat([[0, 1], [1, 0]], 250, 0),
        "ranks": np.argsort(rng.random((500, 3))),
    }[kind]
    pd.DataFrame(x).to_csv("t.csv", index=False)
    with pytest.raises(fst.SourceError, match=r"header=True.*header=False"):
        quietly("t.csv")
    assert_holds(quietly(fst.table("t.csv", header=True)), dict(pd.read_csv("t.csv").items()))
    assert_holds(quietly(fst.table("t.csv", gather={"x": "*"})), {"x": x})
    with_header = np.vstack([range(x.shape[1]), x])
    assert_holds(quietly(fst.table("t.csv", header=False)), {"x": with_header})


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame([[0.5, 1.5], [2.5, 3.5]]),
        pd.DataFrame([[7, 8], [9, 9]]),
        pd.DataFrame({"word": ["a", "b"], "label": ["c", "d"]}),
    ],
)
def test_joined_tables_lose_only_their_headers(frame, path):
    Path("t.csv").write_text(frame.to_csv(index=False) * 2)
    with pytest.warns(UserWarning, match="repeats its header on line 4"):
        store = fst.write(path, "t.csv")
    assert_holds(store, dict(pd.concat([frame] * 2).rename(columns=str).items()))


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("margin", [0, 2])
def test_gaps_at_the_ends_of_a_line_stay_in_their_places(separator, margin):
    x = np.array([[NAN, 1.5, 2.5], [3.5, 1.25, NAN], [NAN] * 3, [0.5, NAN, 4.5]])
    for rows in (x, x[::-1], x[[2, 0, 1, 2]]):
        wide = np.pad(rows, ((0, 0), (margin, margin)), constant_values=NAN)
        pd.DataFrame(wide).to_csv("t.csv", sep=separator, index=False, header=False)
        assert_holds(quietly(fst.table("t.csv", header=False, optional="x")), {"x": rows})
        with pytest.raises(fst.SourceError, match=r"optional=\['x'\]"):
            quietly(fst.table("t.csv", header=False))
        with pytest.raises(fst.SourceError, match="header=False"):
            quietly("t.csv")


@pytest.mark.parametrize("header", [True, False])
def test_a_row_that_is_all_gaps(header, path):
    x = np.array([[3.25, 1.5, 2.5], [NAN] * 3, [0.5, 7.5, 4.5]])
    pd.DataFrame(x, columns=list("abc")).to_csv("t.csv", index=False, header=header)
    options = {"gather": {"x": "*"}} if header else {}
    assert_holds(quietly(fst.table("t.csv", optional="x", **options)), {"x": x})
    with pytest.warns(UserWarning, match=rf"empty cells on line {2 + header}.*optional=\['x'\]"):
        assert_holds(fst.write(path, fst.table("t.csv", **options)), {"x": x[::2]})
    # As a spreadsheet ends a file.
    Path("t.csv").write_text("a,b,c\n" * header + "3.25,1.5,2.5\n0.5,7.5,4.5\n,,\n\n")
    assert_holds(quietly(fst.table("t.csv", **options)), {"x": x[::2]})


def test_a_null_in_a_table_of_one_column(path):
    pl.DataFrame({"a": [None, 1.5, None, None, 2.5]}).write_csv("t.csv")
    assert_holds(quietly(fst.table("t.csv", optional="a")), {"a": pl.read_csv("t.csv")["a"]})
    with pytest.warns(UserWarning, match=r"line 2.*optional=\['a'\]"):
        fst.write(path, "t.csv")
    pl.DataFrame({"a": [1.5, None]}).write_csv("t.csv")
    with pytest.warns(UserWarning, match="ends with empty lines, from line 3"):
        fst.write(path, fst.table("t.csv", optional="a"), mode="w")


def test_only_files_whose_rows_were_lost_get_another_fingerprint():
    def is_corrected(text):
        Path("t.csv").write_text(text)
        return "corrected" in resolve(fst.table("t.csv", optional=["a", "b"])).fingerprint()

    assert is_corrected("a,b\n1,2\n,\n")
    assert not is_corrected("a,b\n1,\n\n,2\na,b\n")


def test_one_column_whose_cells_hold_a_separator(path):
    frame = pd.DataFrame({"genres": ["a|b", "d|e", "g|h"]})
    frame.to_csv("t.csv", index=False)
    with pytest.warns(UserWarning, match="title, 'genres'.*separator=','"):
        fst.write(path, "t.csv")
    assert_holds(quietly(fst.table("t.csv", separator=",")), dict(frame.items()))
    assert quietly(fst.table("t.csv", separator="|")).columns == ("a", "b")


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("names", [[0.1, 0.5, 0.9], [3, 7, 9]])
def test_a_header_of_other_numbers_is_no_row(names, index, separator, rng):
    frame = pd.DataFrame(rng.random((30, 3)), columns=names)
    frame.to_csv("t.csv", index=index, sep=separator)
    with pytest.raises(fst.SourceError, match="header=True"):
        quietly("t.csv")
    store = quietly(fst.table("t.csv", header=True, gather={"x": "*"}, columns=[]))
    assert_holds(store, {"x": frame})


def test_the_largest_floats():
    values = [np.finfo(float).max, -1e300, 5e-324, 0.5]
    pd.DataFrame({"v": values}).to_csv("t.csv", index=False)
    assert_holds(quietly("t.csv"), {"v": values})
    Path("t.csv").write_text("v\n0.5\n9e+308\n1.5\n")
    with pytest.raises(fst.SourceError, match="on line 3"):
        quietly("t.csv")
