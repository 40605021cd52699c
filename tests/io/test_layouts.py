"""Long tables, year-by-month tables, summer time, encodings and exact numbers."""

import contextlib
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hybridsde as hs

STAMPS = pd.date_range("2024-01-13 22:00", periods=24, freq="15min")
WIDE = pd.DataFrame({"when": STAMPS, "room": 20 + np.sin(np.arange(24) / 5), "outside": np.cos(np.arange(24) / 7)})
LONG = WIDE.melt("when", var_name="sensor", value_name="reading")
KEYS = {"long": ["sensor", "reading"], "time_unit": "h"}
MONTHS = np.round(27 + np.random.default_rng(0).normal(size=(8, 12)), 2)
YEARS = pd.DataFrame(
    MONTHS, pd.RangeIndex(1990, 1998, name="Year"), pd.date_range("2000", periods=12, freq="MS").strftime("%b")
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("layouts") / "data.csv"

    def read(content, **keys):
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return hs.read(path, **keys)

    return read


def assert_wide(series, runs=1):
    order = [series.names.index(name) for name in ("room", "outside")]
    np.testing.assert_array_equal([run[:, order] for run in series.values], [WIDE[["room", "outside"]]] * runs)
    np.testing.assert_allclose(series.t, [np.arange(24) / 4] * runs)


LONG_TABLES = {
    "stacked": LONG,
    "interleaved": LONG.sort_values("when", kind="stable"),
    "newest first": LONG.sort_values("when", ascending=False),
    "with an id and a unit": LONG.assign(unit="°C").reset_index(names="id"),
    "a row twice": pd.concat([LONG, LONG[5:6]]),
}


@pytest.mark.parametrize("variant", LONG_TABLES)
def test_a_long_table_reads_as_the_wide_one_and_is_refused_without_the_keyword(read, variant):
    assert_wide(read(LONG_TABLES[variant], **KEYS))
    with pytest.raises(hs.DataError, match=r"long=\['sensor', 'reading'\]"):
        read(LONG_TABLES[variant], time_unit="h")


@settings(max_examples=8)
@given(st.permutations(range(48)), st.sets(st.integers(1, 23), max_size=5))
def test_readings_in_any_order_and_with_any_gaps(read, order, lost):
    series = read(LONG.iloc[[row for row in order if row not in lost]], **KEYS, states="room", inputs="outside")
    np.testing.assert_array_equal(series.values[0][:, 0], WIDE.room.mask(WIDE.index.isin(lost)))
    np.testing.assert_array_equal(series.inputs["outside"][0], WIDE.outside)


def test_each_sensors_clock_passes_midnight(read):
    assert_wide(read(LONG.assign(when=LONG.when.dt.time), **KEYS))
    late = read(LONG.assign(when=LONG.when.dt.time).drop(range(24, 34)), **KEYS)
    np.testing.assert_array_equal(late.values[0][:, 1], WIDE.outside.mask(WIDE.index < 10))


def test_sensors_that_report_at_their_own_times(read):
    late = LONG.assign(when=LONG.when + pd.to_timedelta(7 * (LONG.sensor == "outside"), "s")).sort_values("when")
    np.testing.assert_array_equal(read(late, **KEYS).values[0][1::2, 1], WIDE.outside)
    with pytest.raises(hs.DataError, match="long="):
        read(late, time_unit="h")


def test_a_home_automation_export(read):
    switch = pd.DataFrame({"when": STAMPS[[0, 10]], "sensor": "heater", "reading": ["off", "on"]})
    mode = pd.DataFrame({"when": STAMPS[[3]], "sensor": "mode", "reading": ["eco"]})
    table = pd.concat([LONG.astype({"reading": object}), switch, mode], ignore_index=True)
    table.loc[0, "reading"] = "unavailable"
    with pytest.warns(hs.FitWarning, match="Skipped the columns 'mode'"):
        series = read(table, **KEYS, inputs="heater")
    np.testing.assert_array_equal(series.values[0][:, 0], [np.nan, *WIDE.room[1:]])
    np.testing.assert_array_equal(series.inputs["heater"][0], np.arange(24) >= 10)
    table.loc[30, "reading"] = "1.2.3"
    with pytest.raises(hs.DataError, match=r"'outside' holds '1\.2\.3' in row 31"):
        read(table, **KEYS, states=["room", "outside"])


def test_a_long_table_with_runs_flags_and_a_column_of_inputs(read):
    houses = pd.concat([LONG.assign(house=house, power=house, good=1) for house in (3, 5)], ignore_index=True)
    series = read(houses, **KEYS, group="house", inputs="power")
    assert_wide(series, runs=2)
    assert [set(run) for run in series.inputs["power"]] == [{3}, {5}]
    assert_wide(read(houses, **KEYS, group="blocks"), runs=2)
    houses.loc[2, "good"] = 0
    assert np.argwhere(np.isnan(read(houses, **KEYS, group="house", valid="good").values)).tolist() == [[0, 2, 0]]
    assert np.isnan(read(LONG, **KEYS, valid="outside > 0").values[0][11:]).all()
    with pytest.raises(hs.DataError, match=r"two readings at one time.*group="):
        read(houses.assign(reading=houses.reading + houses.house), **KEYS)


def test_numbered_sensors_without_times(read):
    series = read("channel,value\n1,5\n2,50\n1,6\n2,40\n", long=["channel", "value"], dt=1)
    assert (series.names, series.values[0].tolist()) == (["channel_1", "channel_2"], [[5, 50], [6, 40]])


@pytest.mark.parametrize(("row", "label"), [(0, "Room"), (7, "ro om.")])
def test_a_label_spelled_another_way_is_the_same_label(read, row, label):
    table = LONG.copy()
    table.loc[row, "sensor"] = label
    assert_wide(read(table, **KEYS))
    for rows, keys in [(table, {"time_unit": "h"}), (table.drop(columns="when"), {"dt": 1})]:
        series = read(rows, group="sensor", **keys)
        assert list(map(len, series.t)) == [24, 24]
        assert f"read {label!r} as 'room'" in series.notes


def test_labels_that_share_their_times_stay_apart(read):
    genotypes = LONG.replace({"sensor": {"room": "AA", "outside": "Aa"}})
    assert len(read(genotypes, group="sensor", time_unit="h").t) == 2
    assert read(genotypes, **KEYS).names == ["AA", "Aa"]


GERMAN = ["Jän", "Feb", "Mär", "Apr", "Mai", "Jun", "Jul", "Aug", "Sep", "Okt", "Nov", "Dez"]
YEAR_TABLES = {
    "named months": YEARS.to_csv(),
    "with a mean": YEARS.assign(Annual=YEARS.mean(axis=1)).to_csv(),
    "in German": YEARS.set_axis(GERMAN, axis=1).rename_axis("Jahr").to_csv(sep=";", decimal=","),
    "numbered months": YEARS.set_axis(range(1, 13), axis=1).to_csv(),
    "no header": YEARS.to_csv(header=False),
    "with remarks": " 1990 1997\n"
    + YEARS.to_csv(sep=" ", header=False)
    + " -99.99\n 5N-5S index\n 1981 to 2010 mean\n",
}


@pytest.mark.parametrize("variant", YEAR_TABLES)
def test_years_by_months_are_one_series_and_refused_without_the_keyword(read, variant):
    series = read(YEAR_TABLES[variant], layout="continued")
    np.testing.assert_array_equal(series.values, [MONTHS.reshape(-1, 1)])
    np.testing.assert_allclose(series.t, [1990 + np.arange(96) / 12], rtol=1e-14)
    with pytest.raises(hs.DataError, match="layout='continued'"):
        read(YEAR_TABLES[variant])


def test_a_lost_year_and_an_unfinished_one(read):
    content = YEARS.drop(1993).to_csv(sep=" ", header=False) + "1998 1.5 2.5\n"
    series = read(content, layout="continued", names="index")
    np.testing.assert_allclose(series.t[0], 1990 + np.delete(np.arange(98), range(36, 48)) / 12, rtol=1e-14)
    assert series.values[0][-2:, 0].tolist() == [1.5, 2.5]


def test_an_unnamed_mean_is_asked_about(read):
    content = YEARS.assign(Annual=0.5).to_csv(header=False)
    with pytest.raises(hs.DataError, match=r"13 cells.*states="):
        read(content, layout="continued")
    assert read(content, layout="continued", states=range(1, 13)).values[0].size == 96


def test_days_by_hours_and_rows_without_times(read):
    days = pd.DataFrame(MONTHS.reshape(4, 24), pd.date_range("2024-01-13", periods=4)).add_prefix("h")
    series = read(days.to_csv(), layout="continued", time_unit="h")
    np.testing.assert_allclose(series.t, [np.arange(96)])
    assert series.clock.origin == pd.Timestamp("2024-01-13")
    assert read("5 3 8\n1 4 2\n7\t9\n", layout="continued", dt=1).values[0][:, 0].tolist() == [5, 3, 8, 1, 4, 2, 7, 9]


@pytest.mark.parametrize("step", [10, 60])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("zone", "day"),
    [("Europe/Berlin", "2024-10-26"), ("Europe/London", "2024-03-30"), ("America/Denver", "2023-11-04")],
)
def test_a_clock_that_changes_needs_its_zone(read, zone, day, order, step):
    stamps = pd.date_range(f"{day} 21:00", periods=60, freq=f"{step}min", tz=zone)
    table = pd.DataFrame({"time": stamps.tz_localize(None), "x": np.arange(60) ** 2})[::order]
    series = read(table, time_unit="min", timezone=zone)
    np.testing.assert_array_equal([series.t[0], series.values[0][:, 0]], [step * np.arange(60), np.arange(60) ** 2])
    assert (series.clock.dates(series.t[0]) == stamps).all()
    with pytest.raises(hs.DataError, match="timezone="):
        read(table, time_unit="min")


def test_each_sensor_passes_the_repeated_hour(read):
    stamps = pd.date_range("2024-10-27", periods=24, freq="15min", tz="Europe/Berlin").tz_localize(None)
    for order in (range(48), np.arange(48).reshape(2, 24).T.ravel()):
        assert_wide(read(LONG.assign(when=[*stamps] * 2).iloc[order], **KEYS, timezone="Europe/Berlin"))


def test_an_ordinary_gap_is_no_change_of_the_clock_and_a_skipped_hour_does_not_exist(read):
    assert np.diff(read(WIDE.drop(range(16, 20)), time_unit="h").t[0]).max() == 1.25
    spring = WIDE.assign(when=pd.date_range("2024-03-31", periods=24, freq="15min"))
    assert_wide(read(spring, time_unit="h", timezone="+01:00"))
    with pytest.raises(hs.DataError, match="row 9 of the data does not exist in Europe/Berlin"):
        read(spring, time_unit="h", timezone="Europe/Berlin")


@pytest.mark.parametrize(
    "keys",
    [{"timezone": "Berlin"}, {"timezone": 1}, {"encoding": "ansii"}, {"encoding": "hex"}, {"long": "sensor"}],
    ids=str,
)
def test_a_wrong_keyword_is_named(read, keys):
    with pytest.raises(hs.ConfigError, match=next(iter(keys))):
        read(WIDE, time_unit="h", **keys)


def numbers_under(*names):
    return WIDE.assign(when=np.arange(24) / 4).set_axis(["t", *names], axis=1).to_csv(index=False)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["T (°C)", "x (µm)"]),
        ("cp1252", ["Höhe", "débit"]),
        ("cp1251", ["температура", "давление"]),
        ("cp932", ["温度", "圧力"]),
        ("gbk", ["温度", "压力"]),
        ("utf-16", ["上流", "θ"]),
    ],
)
def test_names_in_a_usual_encoding(read, encoding, names):
    series = read(numbers_under(*names).encode(encoding))
    assert series.names == names
    assert ("encoding=" in repr(series)) == (encoding != "utf-16")


def test_encoding_overrules_the_guess(read):
    content = numbers_under("prędkość", "długość").encode("cp1250")
    assert read(content, encoding="cp1250").names == ["prędkość", "długość"]
    with pytest.warns(hs.FitWarning, match="not utf-8"):
        read(content, encoding="utf-8")


@pytest.mark.parametrize("form", [b"# at 20 \xb0C\n%b", b"%b# \xff\n"])
def test_a_stray_byte_garbles_no_name(read, form):
    assert read(form % numbers_under("θ", "y").encode()).names == ["θ", "y"]


def test_a_stray_byte_in_the_header_spoils_only_its_own_name(read):
    with pytest.warns(hs.FitWarning, match="encoding="):
        assert read(numbers_under("θ", "y!").encode().replace(b"!", b"\xb0")).names == ["θ", "y\ufffd"]


@settings(max_examples=20)
@given(st.lists(st.floats(-1e30, 1e30), min_size=3, max_size=6), st.sampled_from(["", "lost"]), st.sampled_from(".,"))
def test_numbers_are_read_exactly(read, numbers, gap, mark):
    numbers = [0.0000000000000000126, 0.1 + 0.2, *numbers]
    cells = [np.format_float_positional(number, trim="0").replace(".", mark) for number in numbers] + [gap]
    series = read("t;x\n" + "".join(f"{i};{cell}\n" for i, cell in enumerate(cells)), missing="lost", decimal=mark)
    assert series.values[0][:-1, 0].tolist() == numbers


CELLS = st.sampled_from(
    ["", "1", "2.5", "1990", "1991", "a", "A", "on", "2024-10-27 02:30", "2024-10-27T01:00Z", "9:15"]
)
OPTIONS = {"dt": 1, "time": 0, "group": -1, "time_unit": "month", "timezone": "Europe/Berlin", "inputs": "a"}


@settings(max_examples=60)
@given(
    st.lists(st.lists(CELLS, min_size=1, max_size=3), min_size=3, max_size=4).flatmap(
        lambda columns: st.lists(st.tuples(*map(st.sampled_from, columns)).map(",".join), min_size=1, max_size=6)
    ),
    st.sampled_from([{}, {"long": [1, 2]}, {"layout": "continued"}]),
    st.sets(st.sampled_from(sorted(OPTIONS))),
)
def test_any_table_gives_a_series_or_our_error(read, rows, layout, keys):
    with contextlib.suppress(hs.DataError, hs.ConfigError), warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", hs.FitWarning)
        series = read("\n".join(rows), **layout, **{key: OPTIONS[key] for key in keys})
        assert all(np.all(np.diff(t) > 0) for t in series.t)
