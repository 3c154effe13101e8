"""Lines and cells of a text file that look like clutter, and may be data."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import assert_holds, quietly

import featurestore as fst

NAN = np.nan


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
    with pytest.raises(fst.SourceError, match=r"repeats its header.*header=True.*header=False"):
        quietly(fst.table("t.csv", gather={"x": "*"}))
    assert_holds(quietly(fst.table("t.csv", header=True, gather={"x": "*"})), {"x": x})
    with_header = np.vstack([range(x.shape[1]), x])
    assert_holds(quietly(fst.table("t.csv", header=False)), {"x": with_header})


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame([[0.5, 1.5], [2.5, 3.5]]),
        pd.DataFrame({"word": ["count", "cat"], "count": [5, 7]}),
        pd.DataFrame({"word": ["a", "b"], "label": ["c", "d"]}),
    ],
)
def test_joined_tables_lose_only_their_headers(frame, path):
    Path("t.csv").write_text(frame.to_csv(index=False) * 2)
    store = fst.write(path, "t.csv")
    assert_holds(store, dict(pd.concat([frame] * 2).rename(columns=str).items()))


def test_a_repeated_header_of_whole_numbers_may_be_a_row():
    Path("t.csv").write_text(pd.DataFrame([[7, 8], [9, 9]]).to_csv(index=False) * 2)
    with pytest.raises(fst.SourceError, match="repeats its header on line 4"):
        quietly("t.csv")


def test_joined_tables_whose_index_and_gaps_spell_their_header(rng, path):
    x = rng.random((50, 4))
    x[3, 2] = NAN
    Path("t.csv").write_text(pd.DataFrame(x).to_csv() * 2)
    store = fst.write(path, fst.table("t.csv", gather={"x": "*"}, optional="x"))
    assert_holds(store, {"x": [*x, *x], "index": [*range(50)] * 2})


@pytest.mark.parametrize("separator", ",;\t")
def test_gaps_at_the_ends_of_a_line_stay_in_their_places(separator):
    x = np.array([[NAN, 1.5, 2.5], [3.5, 1.25, NAN], [NAN] * 3, [0.5, NAN, 4.5], [NAN, 0.5, NAN]])
    for rows in (x, x[::-1], x[[2, 0, 1]], x[[4, 0, 0, 1]]):
        pd.DataFrame(rows).to_csv("t.csv", sep=separator, index=False, header=False)
        assert_holds(quietly(fst.table("t.csv", header=False, optional="x")), {"x": rows})
        with pytest.raises(fst.SourceError, match=r"optional=\['x'\]"):
            quietly(fst.table("t.csv", header=False))
        with pytest.raises(fst.SourceError, match="header=False"):
            quietly("t.csv")


@pytest.mark.parametrize("pad", [(2, 0), (0, 1)])
def test_empty_columns_beside_a_matrix(pad, path):
    x = np.array([[3.25, 1.5, 2.5], [0.5, 7.5, 4.5]])
    wide = np.pad(x, ((0, 0), pad), constant_values=NAN)
    pd.DataFrame(wide).to_csv("t.csv", index=False, header=False)
    assert_holds(fst.write(path, "t.csv"), {"x": x})
    assert_holds(quietly(fst.table("t.csv", header=False, optional="x")), {"x": wide})


@pytest.mark.parametrize("separator", ",;\t")
def test_words_are_kept_as_they_were_saved(separator, rng):
    words = ["#ai", "null", "NA", "a\u2019b", "a,b;c", '"', "x\u00a0y", "bee", "cow", "#"]
    x = rng.normal(size=(len(words), 2))
    for gaps in ([], [0, 7, 9]):
        x[gaps] = NAN
        for order in (slice(None), [7, *range(1, 7)]):
            frame = pd.DataFrame(x, words).iloc[order]
            frame.to_csv("t.csv", sep=separator, header=False)
            store = quietly(fst.table("t.csv", header=False, optional="x"))
            assert_holds(store, {"x": frame, "word": list(frame.index)})


@pytest.mark.parametrize("header", [True, False])
def test_a_row_that_is_all_gaps(header, path):
    x = np.array([[3.25, 1.5, 2.5], [NAN] * 3, [0.5, 7.5, 4.5]])
    pd.DataFrame(x, columns=list("abc")).to_csv("t.csv", index=False, header=header)
    options = {"gather": {"x": "*"}} if header else {}
    assert_holds(quietly(fst.table("t.csv", optional="x", **options)), {"x": x})
    with pytest.raises(fst.SourceError, match=rf"on line {2 + header}.*optional=\['x'\]"):
        fst.write(path, fst.table("t.csv", **options))
    # As a spreadsheet ends a file.
    Path("t.csv").write_text("a,b,c\n" * header + "3.25,1.5,2.5\n0.5,7.5,4.5\n,,\n\n")
    assert_holds(quietly(fst.table("t.csv", **options)), {"x": x[::2]})


@pytest.mark.parametrize("header", [True, False])
def test_gaps_in_one_column(header, path):
    name, values = "a" if header else "x", [1.5, None, None, 2.5]
    source = fst.table("t.csv", optional=name)
    pd.DataFrame({name: values}).to_csv("t.csv", index=False, header=header)
    assert_holds(quietly(source), {name: [1.5, NAN, NAN, 2.5]})
    # Polars saves a null as a blank line.
    pl.DataFrame({name: values}).write_csv("t.csv", include_header=header)
    assert_holds(quietly(source), {name: [1.5, NAN, NAN, 2.5]})
    with pytest.raises(fst.SourceError, match=f"line {2 + header}.*optional="):
        fst.write(path, "t.csv")


def test_optional_columns_do_not_make_rows_of_clutter(path):
    Path("t.csv").write_text("id,a\nk,2\n,\nj,\n,\n")
    assert_holds(quietly(fst.table("t.csv", optional="a")), {"id": ["k", "j"], "a": [2, NAN]})
    every = fst.table("t.csv", optional=["id", "a"])
    with pytest.raises(fst.SourceError, match=r"line 5.*Remove those lines"):
        fst.write(path, every)
    Path("t.csv").write_text("id,a\nk,2\n,\nj,\n")
    store = fst.write(path, every)
    assert_holds(store, {"id": ["k", "", "j"], "a": [2, NAN, NAN]})


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("rows", [[[0.5, 0.25], [0.1, 0.2]], [["cat", 0.5], ["dog", 0.25]]])
def test_the_default_header_of_two_columns_is_no_count_of_words(rows, index):
    frame = pd.DataFrame(rows)
    frame.to_csv("t.tsv", sep="\t", index=index)
    expected = {"0": frame[0], "1": frame[1]} | ({"index": [0, 1]} if index else {})
    assert_holds(quietly("t.tsv"), expected)


def test_a_decimal_comma_in_one_column_puts_the_points_of_another_in_doubt():
    Path("t.tsv").write_text("score;count\n1234,25;1.200\n0,5;7\n")
    with pytest.raises(fst.SourceError, match=r"'1\.200' in column 'count'.*decimal="):
        quietly("t.tsv")
    expected = {"score": [1234.25, 0.5], "count": [1200, 7]}
    assert_holds(quietly(fst.table("t.tsv", decimal=",")), expected)
    Path("t.tsv").write_text("score\tcount\n1.234,25\t1.200\n0,5\t7\n")
    assert_holds(quietly("t.tsv"), expected)


def test_one_column_whose_cells_hold_a_separator(path):
    frame = pd.DataFrame({"genres": ["a|b", "d|e", "g|h"]})
    frame.to_csv("t.csv", index=False)
    with pytest.raises(fst.SourceError, match=r"'genres'.*separator=','.*header=True"):
        fst.write(path, "t.csv")
    assert_holds(quietly(fst.table("t.csv", separator=",")), dict(frame.items()))
    for option in ({"separator": "|"}, {"header": True}):
        assert quietly(fst.table("t.csv", **option)).columns == ("a", "b")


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
