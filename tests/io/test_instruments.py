"""Tables as instruments and lab software write them."""

import contextlib
import datetime
import struct
import warnings

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

import hybridsde as hs

RNG = np.random.default_rng(0)
T = np.arange(30) / 4
VALUES = RNG.normal(size=(30, 4)).cumsum(axis=0).round(3)
A, B, C, D = VALUES.T


def rows(*columns):
    return [list(row) for row in zip(*(np.broadcast_to(column, 30).tolist() for column in columns), strict=True)]


def save_sheet(path, lines):
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append([None if cell == "" else cell for cell in line])
    book.save(path)
    return path


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instruments")

    def read(lines, separator=",", **keys):
        if separator == "sheet":
            return hs.read(save_sheet(folder / "data.xlsx", lines), **keys)
        (folder / "data.txt").write_text("".join(separator.join(map(str, line)) + "\n" for line in lines), "utf-8")
        return hs.read(folder / "data.txt", **keys)

    return read


def assert_holds(series, *columns, t=T):
    np.testing.assert_allclose(series.values, [np.column_stack(columns)], atol=1e-9)
    np.testing.assert_allclose(series.t, [t], atol=1e-9)


END = "***End_of_Header***"
SEGMENT = [["Channels", 1, ""], ["Time", "10:00:00.125", ""], ["X_Dimension", "Time", ""], ["Delta_X", 0.25, ""]]
SEGMENT += [[END, "", ""], ["X_Value", "Voltage", "Comment"]]
LABVIEW = [["LabVIEW Measurement", ""], ["Separator", "Tab"], ["Time_Pref", "Relative"], [END, ""], ["", ""], *SEGMENT]
STAMPS = pd.Timestamp("2019-08-09 23:50") + pd.to_timedelta(np.arange(30), "min")

# The lines, the keywords, and the names that the columns A and B get.
FORMS = {
    "a table of settings": ([["Rate", "Gain", "Range"], [4, 2, 10], ["t", "a", "b"], *rows(T, A, B)], {}, "a b"),
    "a matrix in the preamble": ([["Matrix"], [1, 0], [0, 1], [], ["t", "a", "b"], *rows(T, A, B)], {}, "a b"),
    "settings and no header": ([["Rate", 4], ["Site", "north"], ["Mode", "fast"], *rows(T, A, B)], {}, "x y"),
    "a title and columns by index": ([["Logger", "north"], *rows(T, A, B)], {"states": [1, 2]}, "x y"),
    "a marker under the names": ([["t", "a", "b"], ["[Data]"], *rows(T, A, B)], {}, "a b"),
    "an empty last column": ([["t", "a", "b", "Comment"], *rows(T, A, B)], {}, "a b"),
    "typed records": (
        [["HDR", "SYSTEM FREQUENCY DATA"], *rows("FREQ", T, A, B), ["FTR", 30]],
        {"time": 1, "states": [2, 3]},
        "x y",
    ),
    "a data logger": (
        [
            ["TOA5", "Station", "CR1000", 1234, "CR1000.Std.32", "CPU:met.CR1", 5678, "Table1"],
            ["TIMESTAMP", "RECORD", "AirT", "Batt"],
            ["TS", "RN", "Deg C", "Volts"],
            ["", "", "Avg", "Smp"],
            *rows(T, np.arange(30), A, B),
        ],
        {"states": ["AirT", "Batt"]},
        "AirT Batt",
    ),
    "merged cells": (
        [
            ["Trajectories"],
            [100],
            ["", "", "hip", "", "knee", ""],
            ["Frame", "t", "X", "Y", "X", "Y"],
            ["", "s", *(["mm"] * 4)],
            *rows(np.arange(30) + 1, T, C, A, D, B),
        ],
        {"states": ["hip_Y", "knee.y"]},
        "hip_Y knee.y",
    ),
    "names above their coordinates": (
        [["Frame#", "Time", "hip", ""], ["", "", "X1", "Y1"], [], *rows(np.arange(30) + 1, T, A, B)],
        {"time": "Time", "states": ["X1", "hip_Y1"]},
        "X1 hip_Y1",
    ),
    "numbered bodies": (
        [
            ["", "Type", "Body", "Body"],
            ["", "ID", 1, 2],
            ["", "", "Position", "Position"],
            ["Frame", "Time", "X", "X"],
            *rows(np.arange(30), T, A, B),
        ],
        {},
        "1_X 2_X",
    ),
    "two levels from pandas": ([["", "a", "a"], ["", "x", "y"], ["t", "", ""], *rows(T, A, B)], {"time": "t"}, "x y"),
    "settings beside the data": (
        [
            [*setting, *row]
            for setting, row in zip([["Length", 30], ["Source", "CH1"]] + [["", ""]] * 28, rows(T, A, B), strict=False)
        ],
        {"time": 2, "states": [3, 4]},
        "x y",
    ),
    "numbers for names": ([["Spectra"], [0, 400, 500], *rows(T, A, B)], {"header": 1, "time": 0}, "400 500"),
    "numbers under the names": ([["t", "a", "b"], ["Gain", 1, 2], *rows(T, A, B)], {"header": [0, 1]}, "a b"),
    "no header after all": ([["north", "wet", "cold"], *rows(T, A, B)], {"header": False}, "x y"),
}


@pytest.mark.parametrize("separator", [",", "\t", "sheet"])
@pytest.mark.parametrize("form", FORMS)
def test_the_data_and_its_names_are_found(read, form, separator):
    lines, keys, names = FORMS[form]
    series = read(lines, separator, **keys)
    assert series.names == names.split()
    assert_holds(series, A, B)


def test_labview_segments(read):
    data, later = rows(T, A), [["Time", "10:00:05", ""] if line[0] == "Time" else line for line in SEGMENT]
    for lines in (LABVIEW + data, [*LABVIEW, *data[:20], ["", ""], *later, *data[20:]]):
        series = read(lines, "\t")
        assert series.names == ["Voltage"]
        assert_holds(series, A)
    assert_holds(read(LABVIEW + rows("", A), "\t", dt=0.25, states="Voltage"), A)


def test_records_with_packed_dates(read):
    lines = [["HDR", "SYSTEM FREQUENCY DATA"], *rows("FREQ", STAMPS.strftime("%Y%m%d%H%M%S"), A), ["FTR", 30]]
    assert_holds(read(lines, time=1, states=2, time_unit="min"), A, t=np.arange(30))


def test_a_buoy_has_names_and_units_in_comments_and_a_column_for_each_field_of_the_date(read):
    fields = {"YY": "%Y", "MM": "%m", "DD": "%d", "hh": "%H", "mm": "%M"}
    data = rows(*map(STAMPS.strftime, fields.values()), A, B, "MM")[::-1]
    data[0][5] = "MM"
    header = ["#YY MM DD hh mm WSPD PRES TIDE".split(), "#yr mo dy hr mn m/s hPa ft".split()]  # noqa: SIM905
    series = read(header + data, "  ", time=list(fields), states=["WSPD", "PRES"], time_unit="min", missing="MM")
    assert_holds(series, np.append(A[:-1], np.nan), B, t=np.arange(30))


LIKELY = np.where(RNG.random((2, 30)) < 0.2, 0.05, 0.99)
POSES = [
    ["scorer", *["net"] * 6],
    ["bodyparts", *["nose"] * 3, *["tail"] * 3],
    ["coords", *["x", "y", "likelihood"] * 2],
]
POSES += rows(np.arange(30), A, B, LIKELY[0], C, D, LIKELY[1])


def test_a_pose_table_is_named_by_its_rows_joined(read):
    assert read(POSES, dt=0.25).names == [f"{a}_{b}" for a in ("nose", "tail") for b in ("x", "y", "likelihood")]
    assert_holds(read(POSES, dt=0.25, states=["nose x", "net/tail/y", "X (tail)"]), A, D, C)
    with pytest.raises(hs.DataError, match="'nose_x', 'tail_x'"):
        read(POSES, dt=0.25, states="x")


def test_each_body_part_is_masked_by_its_own_likelihood(read):
    series = read(POSES, dt=0.25, valid="likelihood > 0.9")
    assert series.names == ["nose_x", "nose_y", "tail_x", "tail_y"]
    assert_holds(series, np.where(np.repeat(LIKELY.T, 2, axis=1) > 0.9, VALUES, np.nan))
    assert f"masked {2 * np.sum(LIKELY < 0.9)} values" in repr(series)
    assert_holds(read(POSES, dt=0.25, states=1, valid="tail likelihood > 0.9"), np.where(LIKELY[1] > 0.9, A, np.nan))


def test_a_particle_tracker_has_four_header_rows_shuffled_spots_and_spots_without_a_track(read):
    header = [["LABEL", "TRACK_ID", "POSITION_X", "POSITION_T"], ["Label", "Track ID", "X", "T"]]
    header += [header[1], ["", "", "(micron)", "(sec)"]]
    tracks = np.repeat(np.arange(6), [2, 3, 4, 5, 6, 10])
    spots = rows([f"ID{k}" for k in range(30)], tracks, A + 50 * tracks, T) + [["ID99", "", 1.5, 0.25]] * 2
    lines = header + [spots[k] for k in RNG.permutation(32)]
    for group, time, state in ([*header[0][1::2], "POSITION_X"], ["Track ID", "T", "X (micron)"]):
        with pytest.warns(hs.FitWarning, match="2 rows with an empty group"):
            series = read(lines, group=group, time=time, states=state)
        found = sorted((run[:, 0].tolist() for run in series.values), key=len)
        assert found == [(A + 50 * k)[tracks == k].tolist() for k in range(6)]


def test_a_label_in_only_the_first_row_of_each_run_is_refused(read):
    with pytest.raises(hs.DataError, match=r"row 2 .* Fill in"):
        read([["run", "t", "x"], *rows(["a", *[""] * 14, "b", *[""] * 14], T, A)], group="run")


FLAGGED = [["t", "x", "area (px)", "nose.score", "status", "seen"]]
FLAGGED += rows(T, A, B, np.where(C > 0, "", D), np.where(D > 0, "ok", "lost"), B > 0)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("area (px) >= -1e-1", B >= -0.1),
        ("-1 < `area (px)` < 1 or abs(2*x - 1) < 3", (abs(B) < 1) | (abs(2 * A - 1) < 3)),
        ("nose.score != 7", C <= 0),
        ("status == 'ok' | t < 1", (D > 0) | (T < 1)),
        ("not seen and status != 'none'", B <= 0),
        ("seen = false", B <= 0),
    ],
)
def test_conditions(read, condition, expected):
    assert_holds(read(FLAGGED, states="x", valid=condition), np.where(expected, A, np.nan))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"valid": "nose.scor > 1"}, "Did you mean 'nose.score'"),
        ({"valid": "x > 1000"}, "holds in no row"),
        ({"valid": "status > 1"}, "not a number"),
        ({"valid": "x >"}, "Cannot read valid"),
        ({"valid": "t(x)"}, "Cannot read valid"),
        ({"valid": 0.9}, "as text"),
        ({"header": 40}, "Correct header="),
        ({"header": "first"}, "whole number"),
        ({"unwrap": "t"}, "neither a state nor an input"),
        ({"unwrap": {"x": 0}}, "positive"),
    ],
)
def test_mistakes_are_named(read, keys, message):
    with pytest.raises((hs.DataError, hs.ConfigError), match=message):
        read(FLAGGED, states="x", **keys)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([*"x<>=()-*&~`'1 ", "**", "abs", "not", "seen", "status", "'ok'", "1e999"]), max_size=7)
)
def test_any_condition_gives_a_series_or_our_error(read, pieces):
    with contextlib.suppress(hs.DataError, hs.ConfigError), warnings.catch_warnings(action="error"):
        values = read(FLAGGED, states="x", valid="".join(pieces)).values[0][:, 0]
        assert np.all(np.isnan(values) | (values == A))


@pytest.mark.parametrize(("period", "unwrap"), [(2 * np.pi, "angle"), (360, True), (4096, {"angle": 4096})])
def test_angles_are_unwrapped_in_the_order_of_time_and_across_lost_frames(read, period, unwrap):
    angle = period * (0.13 * np.arange(30) + 0.01 * A - 0.01 * A[0])
    lost = np.arange(30) == 15
    data = rows(T, np.where(lost, 0.5 * period, angle % period), ~lost)[::-1]
    series = read([["t", "angle", "ok"], *data], unwrap=unwrap, valid="ok", time_direction="forward")
    assert_holds(series, np.where(lost, np.nan, angle))


def test_another_period_is_asked_for(read):
    with pytest.raises(hs.DataError, match="neither 2π nor 360"):
        read([["t", "count"], *rows(T, 23 * np.arange(30) % 256)], unwrap=True)


@pytest.mark.parametrize("kind", ["time", "duration", "date"])
def test_clock_cells_keep_their_microseconds(read, kind):
    start, steps = datetime.datetime(2024, 5, 6, 10), [datetime.timedelta(microseconds=400 * k) for k in range(30)]
    cells = {"duration": steps, "date": [start + step for step in steps]}
    cells["time"] = [moment.time() for moment in cells["date"]]
    assert_holds(
        read([["t", "x"], *zip(cells[kind], A, strict=True)], "sheet", time_unit="ms"), A, t=0.4 * np.arange(30)
    )


def element(kind, content):
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)


def test_the_handle_of_a_matlab_table_is_not_data(tmp_path):
    """Version 7 stores a table as an opaque array: three names, and six whole numbers."""
    handle = element(6, struct.pack("<II", 13, 0)) + element(5, struct.pack("<ii", 6, 1)) + element(1, b"")
    handle += element(6, struct.pack("<6I", 0xDD000000, 2, 1, 1, 1, 1))
    names = b"".join(element(1, name) for name in (b"T", b"MCOS", b"table"))
    table = element(14, element(6, struct.pack("<II", 17, 0)) + names + element(14, handle))
    for name, arrays in {"alone.mat": {}, "beside.mat": {"x": A}}.items():
        savemat(tmp_path / name, arrays)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes() + table)
        with pytest.raises(hs.DataError, match="writetable"):
            hs.read(tmp_path / name, dt=0.25, variable="T" if arrays else None)
    assert_holds(hs.read(tmp_path / "beside.mat", dt=0.25), A)
