"""A table as people save it gives the series of the clean file, or a message that names the way out."""

import contextlib
import gzip
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hybridsde as hs

T = np.arange(40) / 4
VALUES = (np.random.default_rng(0).normal(size=(40, 2)).cumsum(axis=0) * [1, 900]).round(3)
VALUES[7, 0] = np.nan
FRAME = pd.DataFrame({"t": T, "x": VALUES[:, 0], "θ (°)": VALUES[:, 1]})
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = CLEAN.splitlines()


def text(*lines):
    return "\n".join(lines) + "\n"


def export(**keys):
    return FRAME.to_csv(**{"index": False, "lineterminator": "\n"} | keys)


def grouped_digits(marks):
    return export(sep=";", float_format="{:,.3f}".format).translate(str.maketrans(",.", marks))


SAME = {
    "semicolons and decimal commas": export(sep=";", decimal=","),
    "tabs and decimal commas": export(sep="\t", decimal=","),
    "spaces and decimal commas": export(sep=" ", decimal=",", na_rep="NaN"),
    "quoted decimal commas": export(decimal=","),
    "bars": export(sep="|"),
    "aligned by spaces": FRAME.to_string(index=False),
    "thousands commas": grouped_digits(",."),
    "thousands points": grouped_digits(".,"),
    "thousands spaces": grouped_digits("\u00a0,"),
    "typographic minus": CLEAN.replace("-", "−"),
    "Fortran exponents": export(float_format="%.8E").replace("E", "D"),
    "all quoted": export(quoting=1),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")},
    "gzip": gzip.compress(CLEAN.encode()),
    **{repr(end): CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\n\n", ",\n")},
    "title": text("Run 3, in water", "", CLEAN),
    "metadata": text("sep=,", "Date,2024-01-31", "Time,12:00", "Rate,4", ",,", CLEAN),
    "long preamble": text(*(f"Setting {i}: {i}" for i in range(60)), export(sep=";")),
    "long padding": CLEAN + ",,\n" * 5000,
    "comments": text("% made by a script", HEADER, *ROWS[:5], "# bumped the table", *ROWS[5:]),
    "commented header": "# " + CLEAN,
    "row of groups": text("Clock,Sensors,Sensors", CLEAN),
    **{f"units {row}": text(HEADER, row, *ROWS) for row in ("s,mm,deg", "[s],[mm],", "-,-,-", "seconds,1,m/s")},
    "blank rows": text(HEADER, "", *ROWS[:9], "  ", ",,", *ROWS[9:], ",,", ",,"),
    "header repeated": text(HEADER, *ROWS[:9], HEADER, *ROWS[9:]),
    "footer": text(CLEAN, "Total,12.5,3", "Exported by a logger, version 2"),
    "padded names": text(' t , x\u200b,"θ\n(°)"', *ROWS),
    **{f"missing {mark}": export(na_rep=mark) for mark in ("NA", "n.a.", "-", "?", ".", "null", "#N/A", "missing")},
    "index": export(index=True),
    "index saved twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "R's row numbers": text(HEADER, *(f'"{i + 1}",{row}' for i, row in enumerate(ROWS))),
    "row counter": FRAME.reset_index(names="Sample").to_csv(index=False),
    "time as the index": FRAME.set_index("t").rename_axis(None).to_csv(),
    "shuffled": FRAME.sample(frac=1, random_state=0).to_csv(),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("variants") / "data.csv"

    def read(content, **keys):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return hs.read(path, **keys)

    return read


def assert_clean(series, t=T):
    np.testing.assert_allclose(series.values, [VALUES], rtol=1e-14)
    np.testing.assert_allclose(series.t, [t], atol=1e-9)


@pytest.mark.parametrize("variant", SAME)
def test_a_variant_reads_as_the_clean_file(read, variant):
    series = read(SAME[variant])
    assert series.names == ["x", "θ (°)"]
    assert_clean(series)


def test_windows_1252(read):
    assert read(CLEAN.replace("θ", "µ").encode("cp1252")).names == ["x", "µ (°)"]


def test_a_name_in_another_case_keeps_the_spelling_asked_for(read):
    series = read(CLEAN.upper(), time="t", states=["x", "θ (°)"])
    assert series.names == ["x", "θ (°)"]
    assert_clean(series)


def test_a_code_for_missing_values(read):
    assert_clean(read(export(na_rep="-999"), missing=-999))
    assert_clean(read(export(na_rep="lost"), missing=["lost"]))


def test_the_series_says_what_was_skipped(read):
    said = repr(read(text("Run 3", export(index=True), "The end")))
    for fact in ("1 run", "40 rows", "step 0.25", "1 missing value", "above the table ('Run 3')", "below", "index"):
        assert fact in said


def test_names_that_begin_like_a_month(read):
    assert read("Marker 1,Decay 2\n5,3\n1,4\n", dt=1).names == ["Marker 1", "Decay 2"]


@pytest.mark.parametrize("separator", ",\t")
def test_without_a_time_column_a_row_of_empty_cells_is_missing(read, separator):
    series = read("a,b\n5,3\n,\n1,4\n".replace(",", separator), dt=1)
    np.testing.assert_array_equal(series.values, [[[5, 3], [np.nan, np.nan], [1, 4]]])


def test_stray_quotes_do_not_swallow_rows(read):
    with pytest.raises(hs.DataError, match="stray quote"):
        read('t,x,note\n0,5,ok\n1,3,"\n2,4,ok\n3,1,"\n4,2,ok\n', states="x")


def test_a_label_is_not_taken_for_a_footer(read):
    series = read("who,t,x\n1,0,5\n1,1,6\n1,2,4\nMax,0,7\nMax,1,8\nTotal,,30\n", group="who")
    assert [run[:, 0].tolist() for run in series.values] == [[5, 6, 4], [7, 8]]


@pytest.mark.parametrize(
    ("content", "decimal", "expected"),
    [
        ("t;x\n0;1,250\n1;2,500\n", ",", [1.25, 2.5]),
        ("t;x\n0;1,250\n1;2,500\n", ".", [1250, 2500]),
        ("x\n1,25\n2,5\n", ",", [1.25, 2.5]),
    ],
)
def test_an_ambiguous_comma_is_asked_about(read, content, decimal, expected):
    with pytest.raises(hs.DataError, match="decimal=','"):
        read(content, dt=1)
    assert read(content, dt=1, decimal=decimal).values[0][:, 0].tolist() == expected


@pytest.mark.parametrize("cell", ["(1.5)", "1.5-", "about 2", "12 mm", "#DIV/0!", "1.2.3"])
@pytest.mark.parametrize("row", [0, -1])
def test_an_odd_number_is_refused_even_at_an_edge(read, cell, row):
    frame = FRAME.astype(object)
    frame.iloc[row, 1] = cell
    with pytest.raises(hs.DataError, match=re.escape(f"holds {cell!r}")):
        read(frame.to_csv(index=False))


def stamped(form, step="D", start="2021-01-03"):
    stamps = pd.date_range(start, periods=40, freq=step)
    return FRAME.assign(t=stamps.strftime(form)).rename(columns={"t": "when"}).to_csv(index=False)


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%Y%m%d"]
)
def test_dates(read, form):
    assert_clean(read(stamped(form), time="when", time_unit="week"), np.arange(40) / 7)
    with pytest.raises(hs.DataError, match="time_unit="):
        read(stamped(form), time="when")


@pytest.mark.parametrize(
    "form", ["%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p"]
)
def test_clock_times_across_midnight(read, form):
    assert_clean(read(stamped(form, "15min", "2021-01-13 20:00"), time_unit="hours"))


def test_other_forms_of_time(read):
    apart = stamped("%d.%m.%Y,%H:%M", "15min", "2021-01-13 20:00").replace("when", "Date,Time").replace('"', "")
    assert_clean(read(apart, time_unit="h"))
    summer = pd.date_range("2021-03-28", periods=40, freq="15min", tz="Europe/Berlin")
    assert_clean(read(FRAME.assign(t=summer).to_csv(), time_unit="h"))
    assert_clean(read(stamped("%M:%S.%f", "250ms"), time_unit="s"))
    assert_clean(read(stamped("%Y-%m-%d", "QE"), time_unit="year"))
    assert_clean(read(FRAME.assign(t=44200 + T).rename(columns={"t": "Date"}).to_csv(), time_unit="day"))
    with pytest.raises(hs.ConfigError, match="plain numbers"):
        read(CLEAN, time_unit="h")


@pytest.mark.parametrize(
    ("form", "step", "unit", "date_format"),
    [("%d/%m/%Y", "YS", "year", "%d/%m/%Y"), ("%M:%S", "s", "s", "%M:%S"), ("%H:%M", "min", "min", "%H:%M")],
)
def test_an_ambiguous_stamp_is_asked_about(read, form, step, unit, date_format):
    content = stamped(form, step).replace("01/01/", "01/02/")
    with pytest.raises(hs.DataError, match=f"date_format=.*{date_format}"):
        read(content, time_unit=unit)
    assert_clean(read(content, time_unit=unit, date_format=date_format), np.arange(40))


def test_falling_time(read):
    header, *rows = stamped("%Y-%m-%d").splitlines()
    assert_clean(read(text(header, *rows[::-1]), time_unit="day"), np.arange(40))
    assert_clean(read(text(header, *rows[::-1]), dt=0.25))
    newest_first, countdown = FRAME[::-1].to_csv(), FRAME.assign(t=-T).to_csv()
    ages = FRAME.assign(t=-T).rename(columns={"t": "Age_BP"})[::-1].to_csv()
    for content, direction in [(newest_first, "forward"), (countdown, "backward"), (ages, "backward")]:
        with pytest.raises(hs.DataError, match="time_direction="):
            read(content)
        assert_clean(read(content, time_direction=direction))
    with pytest.raises(hs.ConfigError, match="needs a time column"):
        read(FRAME[["x"]].to_csv(), dt=1, time_direction="backward")


def test_stacked_runs_are_never_sorted_together(read):
    stacked = text(HEADER, *ROWS[::2], *ROWS[1::2])  # the times are unique
    with pytest.raises(hs.DataError, match="group="):
        read(stacked)
    for series in (read(stacked, group="blocks"), read(text(HEADER, *ROWS[::2], "", *ROWS[1::2]))):
        np.testing.assert_array_equal(series.values, [VALUES[::2], VALUES[1::2]])


def test_a_state_given_as_the_time_is_not_sorted_by(read):
    noisy = np.random.default_rng(0).normal(size=40)
    with pytest.raises(hs.DataError, match="jumps back"):
        read(FRAME.assign(x=noisy).to_csv(), time="x")


def test_blank_lines_without_a_time_column(read):
    rows = [f"{np.sin(k)},{np.cos(k / 3)}" for k in range(20)]
    assert [len(t) for t in read(text(*rows, "", "9,9", "9.5,8.5"), dt=1).t] == [20, 2]
    with pytest.warns(hs.FitWarning, match="group='blocks'"):
        assert len(read(text(*rows[:8], "", *rows[8:]), dt=1).t) == 1
    assert [len(t) for t in read(text(*rows[:8], "", *rows[8:]), dt=1, group="blocks").t] == [8, 12]


PIECES = [*'\n\n\n,,;\t "#-', "t", "x", "1", "2.5", "0,5", "1,234", "1e999", "NA", "12:30", "1/2/2020", "20200101", "θ"]
KEYS = st.fixed_dictionaries(
    {},
    optional={
        "dt": st.just(1),
        "time": st.sampled_from([0, "t", [0, 1]]),
        "group": st.sampled_from([-1, "blocks"]),
        "time_unit": st.just("day"),
        "decimal": st.just(","),
        "layout": st.sampled_from(["columns", "rows"]),
    },
)


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join) | st.binary(max_size=20), KEYS)
def test_any_content_gives_a_series_or_our_error(read, content, keys):
    with contextlib.suppress(hs.DataError, hs.ConfigError), warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", hs.FitWarning)
        series = read(content, **keys)
        assert all(
            len(t) == len(run) and np.all(np.diff(t) > 0) for t, run in zip(series.t, series.values, strict=True)
        )


@settings(max_examples=50)
@given(
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", ".")]),
    st.lists(st.sampled_from(["", "A title", "# a comment", "Rate: 4 Hz", "Run 3; cold, wet"]), max_size=3),
    st.sampled_from([[], ["s", "mm", "°"]]),
    st.lists(st.sampled_from(["", "The end", "Saved 2024-01-31"]), max_size=2),
    st.sampled_from(["utf-8", "utf-16"]),
    st.permutations(range(40)).filter(lambda order: 17 <= np.sum(np.diff(order) < 0) <= 22) | st.just(range(40)),
)
def test_faults_in_any_combination_give_the_right_values(read, marks, above, units, below, encoding, order):
    header, *rows = export(sep=marks[0], decimal=marks[1]).splitlines()
    content = text(*above, header, marks[0].join(units), *(rows[i] for i in order), *below)
    assert_clean(read(content.encode(encoding)))
