import contextlib
import datetime
import gzip
import warnings

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

import hybridsde as hs

T = np.arange(30) / 2
VALUES = np.random.default_rng(0).normal(size=(30, 2)).cumsum(axis=0).round(3)
FRAME = pd.DataFrame({"t": T, "x": VALUES[:, 0], "y": VALUES[:, 1]})


def cells(*arrays):
    array = np.empty(len(arrays), dtype=object)
    for i, part in enumerate(arrays):
        array[i] = part
    return array


def workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


def save_v73(path, **variables):
    """As MATLAB lays it out: a header before the HDF5, reversed axes, and a cell's arrays under #refs#."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if isinstance(value, list):
                parts = [file.create_dataset(f"#refs#/{name}{i}", data=part.T).ref for i, part in enumerate(value)]
                file.create_dataset(name, data=[parts], dtype=h5py.ref_dtype).attrs["MATLAB_class"] = np.bytes_("cell")
            else:
                file.create_dataset(name, data=np.atleast_2d(value).T).attrs["MATLAB_class"] = np.bytes_("double")
        file.create_dataset("note", data=np.ones((9, 1), "uint16")).attrs["MATLAB_class"] = np.bytes_("char")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


ROWS = [list(FRAME), *FRAME.to_numpy().tolist()]
AS_TEXT = [[t, str(x).replace(".", ","), y] for t, x, y in ROWS]
WRITERS = {
    "plain.xlsx": FRAME.to_excel,
    "offset.XLSX": lambda path: workbook(
        path,
        notes=[["Measured in", 2024]],
        data=[[], [None, "A title"], *([None, *row] for row in [ROWS[0], ["s", "mm", "mm"], *ROWS[1:], ["Sum", 1, 2]])],
    ),
    "text.xlsx": lambda path: workbook(path, data=AS_TEXT),
    "plain.parquet": FRAME.to_parquet,
    "indexed.parquet": FRAME.set_index("t").to_parquet,
    "plain.npy": lambda path: np.save(path, FRAME.to_numpy()),
    "transposed.npy": lambda path: np.save(path, FRAME.to_numpy().T),
    "records.npy": lambda path: np.save(path, FRAME.to_records(index=False)),
    "vectors.npz": lambda path: np.savez(path, **FRAME, rate=2),
    "matrix.npz": lambda path: np.savez_compressed(path, t=T, states=VALUES.T),
    "matrix.mat": lambda path: savemat(path, {"t": T, "X": VALUES, "note": "cold"}),
    "struct.mat": lambda path: savemat(path, {"run": {name: FRAME[name].to_numpy() for name in FRAME}}),
    "v73.mat": lambda path: save_v73(path, t=T, X=VALUES),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    for name, write in WRITERS.items():
        write(folder / name)
    return folder


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_plain_and_gzipped(folder, name):
    (folder / f"{name}.gz").write_bytes(gzip.compress((folder / name).read_bytes()))
    for series in (hs.read(folder / name), hs.read(folder / f"{name}.gz")):
        assert series.names == ["x", "y"]
        np.testing.assert_allclose(series.values, [VALUES], rtol=1e-14)
        np.testing.assert_allclose(series.t, [T])


@settings(max_examples=60)
@given(st.sampled_from(list(WRITERS)), st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_gives_true_values_or_our_error(folder, name, share):
    content, path = (folder / name).read_bytes(), folder / f"cut-{name}"
    path.write_bytes(content[: int(share * len(content))])
    with contextlib.suppress(hs.DataError), warnings.catch_warnings(action="error"):
        assert np.isin(hs.read(path).values, VALUES).all()


def test_sheets_and_their_dates(tmp_path):
    days = [[datetime.datetime(2024, 2, 28) + datetime.timedelta(days=t), *row] for t, *row in ROWS[1:]]
    workbook(tmp_path / "a.xlsx", first=ROWS, second=[["Date", "x", "y"], *days])
    with pytest.raises(hs.DataError, match=r"'first', 'second'.*sheet="):
        hs.read(tmp_path / "a.xlsx")
    for sheet in ("Second", 1):
        np.testing.assert_allclose(hs.read(tmp_path / "a.xlsx", sheet=sheet, time_unit="day").t, [T])


@pytest.mark.parametrize("stamps", [pd.Timestamp("2024-01-31", tz="UTC"), pd.Timedelta(0)])
def test_dates_and_durations_in_parquet(tmp_path, stamps):
    FRAME.assign(t=stamps + pd.to_timedelta(T, unit="h")).to_parquet(tmp_path / "a.parquet")
    np.testing.assert_allclose(hs.read(tmp_path / "a.parquet", time_unit="h").t, [T])


@pytest.mark.parametrize("turn", [np.array, np.transpose])
def test_cells_are_runs_in_either_axis_order(tmp_path, turn):
    runs, times = [turn(VALUES), turn(VALUES[:9])], [T[:, None], T[:9, None]]
    savemat(tmp_path / "old.mat", {"Y": cells(*runs), "clock": cells(*times), "other": np.eye(3)})
    save_v73(tmp_path / "new.mat", Y=runs, clock=times, other=np.eye(3))
    for path in tmp_path.iterdir():
        with pytest.raises(hs.DataError, match="variable="):
            hs.read(path, dt=1)
        series = hs.read(path, variable="Y", time="clock")
        assert [run.tolist() for run in series.values] == [VALUES.tolist(), VALUES[:9].tolist()]
        assert series.t[1].tolist() == T[:9].tolist()


def test_three_axes(tmp_path):
    runs = np.stack([VALUES, 2 * VALUES, 3 * VALUES])
    savemat(tmp_path / "a.mat", {"usual": runs, "turned": runs.transpose(1, 2, 0)})
    np.testing.assert_array_equal(hs.read(tmp_path / "a.mat", variable="usual", dt=1).values, runs)
    with pytest.raises(hs.DataError, match="axes="):
        hs.read(tmp_path / "a.mat", variable="turned", dt=1)
    turned = hs.read(tmp_path / "a.mat", variable="turned", dt=1, axes=["time", "states", "runs"])
    np.testing.assert_array_equal(turned.values, runs)


def test_a_pickle_is_not_loaded(tmp_path):
    np.save(tmp_path / "a.npy", cells(VALUES, VALUES[:3]))
    with pytest.raises(hs.DataError, match="never loaded"):
        hs.read(tmp_path / "a.npy", dt=1)


def test_several_files_are_runs(tmp_path):
    FRAME.to_csv(tmp_path / "run[2].csv")
    FRAME[["y", "t", "x"]][:9].rename(columns=str.upper).to_csv(tmp_path / "run[10].csv")
    for given_as in (tmp_path / "run*.csv", [tmp_path / "run[2].csv", tmp_path / "run[10].csv"]):
        assert [run.tolist() for run in hs.read(given_as).values] == [VALUES.tolist(), VALUES[:9].tolist()]
    FRAME[["t", "x"]].to_csv(tmp_path / "run[11].csv")
    for given_as, message in [("run*", r"run\[11\].*states="), ("none*", "No such file"), ("", "folder")]:
        with pytest.raises(hs.DataError, match=message):
            hs.read(tmp_path / given_as)


@pytest.mark.parametrize(
    ("name", "keys", "shape", "first_step"),
    [
        ("cascaded_tanks.csv", {"dt": 4, "states": "yEst", "inputs": "uEst"}, (1, 1024, 1), 4),
        ("lynx_hare.csv", {}, (1, 21, 2), 1),
        ("ngrip.csv", {"time_direction": "backward"}, (1, 4985, 4), 10),
        ("pendulum.mat", {"variable": "Y_id", "time": "Time_id"}, (4, 9167, 2), 0.001),
        ("treasury_10y.csv", {"time_unit": "year"}, (1, 14802, 1), 1 / 365.25),
        ("cmu/mocap35_rebuilt.mat", {"variable": "Xtr", "dt": 1 / 120}, (16, 300, 50), 1 / 120),
    ],
)
def test_real_files_load_as_they_are(real_data, name, keys, shape, first_step):
    series = hs.read(real_data / name, **keys)
    assert np.shape(series.values) == shape
    assert series.t[0][1] - series.t[0][0] == pytest.approx(first_step)
