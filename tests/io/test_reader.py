import contextlib
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import hybridsde as hs


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "data.csv"

    def read(text, **keys):
        path.write_bytes(text.encode())
        return hs.read(path, **keys)

    return read


@given(
    arrays(float, (6, 2), elements=st.floats(allow_infinity=False)),
    st.sampled_from([",", ", ", ";", "\t", " ", "   "]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff", "# a comment, with a comma\n\n"]),
)
def test_what_is_written_is_read(read, values, separator, newline, preamble):
    rows = [["t", "a", "b"], *([k / 2, *row] for k, row in enumerate(values.tolist()))]
    text = preamble + "".join(separator.join(map(str, row)) + newline for row in rows)
    series = read(text, states=["a", "b"])
    np.testing.assert_array_equal(series.values[0], values)
    np.testing.assert_array_equal(series.t[0], np.arange(6) / 2)


@given(st.text('0123456789.,;- \t\n"#tex', max_size=60), st.sampled_from(["table", "columns", "rows"]))
def test_any_text_gives_a_series_or_our_error(read, text, layout):
    with contextlib.suppress(hs.DataError), warnings.catch_warnings(action="ignore", category=hs.FitWarning):
        series = read(text, layout=layout, dt=1)
        assert [len(t) for t in series.t] == [len(run) for run in series.values]


def test_groups_inputs_and_missing_values(read):
    series = read("trial,t,x,u\nb,0,1,5\na,0,2,6\nb,1,,7\na,2,4,8\nb,3,5,9\n", group="trial", inputs=["u"])
    assert series.names == ["x"]
    assert [t.tolist() for t in series.t] == [[0, 1, 3], [0, 2]]
    np.testing.assert_array_equal(series.values[0][:, 0], [1, np.nan, 5])
    assert series.inputs["u"][1].tolist() == [6, 8]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("1,5,0\n2,7,0.5\n4,,1\n", {"layout": "columns", "time": -1}),
        ("1,5,0,\n2,7,0.5,\n4,,1,\n", {"layout": "columns", "time": -1}),
        ("1 2 4\n5 7\n", {"layout": "rows", "dt": 0.5}),
        ("time,0,0.5,1\nfirst,1,2,4\nsecond,5,7\n", {"layout": "rows"}),
    ],
)
def test_layouts_with_a_run_in_each_line(read, text, keys):
    series = read(text, **keys)
    assert series.names == ["x"]
    assert [run[:, 0].tolist() for run in series.values] == [[1, 2, 4], [5, 7]]
    assert [t.tolist() for t in series.t] == [[0, 0.5, 1], [0, 0.5]]


@pytest.mark.parametrize("header", ["", "a,Time (s)\n", "a,clock\n", "# a,t\n"])
def test_an_evident_time_column_is_found(read, header):
    series = read(header + "3,0\n1,2\n4,4\n1,6\n")
    assert series.t[0].tolist() == [0, 2, 4, 6]
    assert series.values[0][:, 0].tolist() == [3, 1, 4, 1]


def test_dt_overrides_the_time_column(read):
    series = read("t,T\n0,3\n0,1\n7,4\n", dt=2)
    assert series.names == ["T"]
    assert series.t[0].tolist() == [0, 2, 4]


def test_a_blank_line_in_a_single_column_is_a_missing_value(read):
    np.testing.assert_array_equal(read("1\n\n3\n8\n", dt=1).values[0][:, 0], [1, np.nan, 3, 8])


def test_text_columns_are_skipped_aloud(read):
    with pytest.warns(hs.FitWarning, match="'note'"):
        assert read("t,x,note\n0,1,ok\n1,3,bad\n").names == ["x"]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("", {}, "holds no data"),
        ("t,x\n", {}, "no rows"),
        ("a,b\n1,5\n4,2\n2,2\n", {}, "time=.*dt="),
        ("t,pos\n0,1\n1,2\n", {"states": ["poss"]}, "'poss'. Did you mean 'pos'"),
        ("0,1\n1,2\n", {"time": 2}, "no column 2"),
        ("t,x\n0,1\n1,oops\n", {}, "'x' holds 'oops' in row 2"),
        ("t,x\n0,1\n#DIV/0!,2\n", {}, "holds '#DIV/0!'"),
        ("t x y\n0 1 2\n1   3\n", {}, "write NaN"),
        ("20,127\n20,027\n", {"dt": 1}, "decimal comma"),
        ("frame,clock,x\n0,0.1,5\n1,0.25,2\n2,0.31,4\n", {}, "evidently time"),
        ("t,x\n0,1\n1,2,3\n", {}, "more cells"),
        ("t,x,x\n0,1,2\n1,2,3\n", {}, "'x' is used twice"),
        ("t,x\n0,1\n1,inf\n", {}, "'x' is infinite"),
        ("t,x\n0,1\n1,2\n0,3\n1,4\n", {}, "group="),
        ("t,x\n0,1\n1,2\n", {"states": ["x"], "inputs": ["x"]}, "one role"),
        ("t,x\n0,1\n1,2\n", {"layout": "wide"}, "Unknown layout"),
    ],
)
def test_mistakes_are_named(read, text, keys, message):
    with pytest.raises((hs.DataError, hs.ConfigError), match=message):
        read(text, **keys)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(hs.DataError, match=r"absent\.csv"):
        hs.read(tmp_path / "absent.csv")


@pytest.mark.parametrize(("header", "names"), [("0,1", ["0", "1"]), ("# y,x", ["y", "x"]), ("V,x", ["V", "x"])])
def test_headers_as_pandas_and_numpy_write_them(read, header, names):
    series = read(header + "\n0.5,3.5\n1.0,1.5\n1.5,4.5\n", dt=0.1)
    assert (series.names, len(series.t[0])) == (names, 3)


def test_dt_does_not_join_stacked_runs_silently(read):
    with pytest.warns(hs.FitWarning, match="jumps back 1 time"):
        read("t,x\n0,1\n1,2\n0,3\n1,4\n", dt=1)
