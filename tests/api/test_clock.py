"""A model keeps the clock of its data, and other data is put on it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hybridsde as hs
from hybridsde.cli.main import main
from hybridsde.data.clock import Clock, converted
from tests.cases import exact_ou

HOURS = np.arange(900) / 2
TABLE = pd.DataFrame(
    {
        "time": pd.date_range("2024-01-01", periods=900, freq="30min"),
        "x": 2 * np.sin(HOURS * np.pi / 12) + exact_ou(noise=0.05, n=900, dt=0.5).values[0][:, 0],
    }
)
LATER, FUTURE = TABLE[744:860], TABLE[860:884]  # from noon on
DAILY = {"degree": 1, "terms": ["sin(pi*t/12)", "cos(pi*t/12)"]}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clock")

    def read(*tables, **keys):
        for i, table in enumerate(tables):
            table.to_csv(folder / f"{i}.csv", index=False)
        return hs.read([folder / f"{i}.csv" for i in range(len(tables))], **{"time_unit": "h"} | keys)

    return read


@pytest.fixture(scope="module")
def fit(read):
    return hs.fit(read(TABLE[:720]), **DAILY)


def assert_future(forecast):
    np.testing.assert_allclose(forecast.mean[:, 0], FUTURE.x, atol=0.2)


@pytest.mark.parametrize(("unit", "step"), [("h", 0.5), ("min", 30), ("day", 1 / 48)])
def test_a_later_file_in_any_unit_is_forecast_on_the_models_clock(read, fit, unit, step):
    later = read(LATER, time_unit=unit)
    for t in (later.t[0][-1] + step * np.arange(1, 25), FUTURE.time, FUTURE.time.astype(str).tolist()):
        forecast = fit.forecast(later, t, paths=20)
        assert_future(forecast)
        np.testing.assert_allclose(forecast.t, step * np.arange(116, 140))
        assert list(forecast.dates) == list(FUTURE.time)
    np.testing.assert_array_equal(fit.smooth(later).t, later.t)
    assert fit.backtest(later, 4, origins=5, paths=10).mse.max() < 0.05


def test_times_of_day_and_stamps_with_an_offset_are_local_time(read, fit):
    for stamps in (LATER.time.dt.time, LATER.time.dt.tz_localize("+09:00")):
        later = read(LATER.assign(time=stamps))
        assert_future(fit.forecast(later, later.t[0][-1] + np.arange(1, 25) / 2, paths=20))


def test_dates_serve_wherever_times_do(fit):
    assert fit.drift([1.0], t="2024-01-02 06:00") == fit.drift([1.0], t=30)
    np.testing.assert_array_equal(fit.simulate([0], TABLE.time[4:9].to_numpy()), fit.simulate([0], HOURS[4:9]))
    with pytest.raises(hs.DataError, match="the data had none"):
        hs.fit(exact_ou(n=200), degree=1).simulate([0], TABLE.time[:3])


def test_files_read_together_share_a_clock(read):
    series = read(LATER, TABLE[6:100])
    assert series.clock == Clock(pd.Timestamp("2024-01-01 03:00"), "h")
    assert [t[0] for t in series.t] == [369, 0]


def test_a_fit_made_from_another_keeps_its_clock(read, fit):
    later = read(LATER)
    for other in (hs.fit(later, model="physics", physics=fit), fit.distill([], series=later)):
        assert other.clock == fit.clock
        assert other.drift([0.0], t=24).item() == pytest.approx(np.pi / 6, rel=0.1)  # the slope of the rhythm


@pytest.mark.parametrize("step", ["MS", "ME", "QE"])
def test_months_are_counted_by_the_calendar_in_every_file(read, step):
    table = TABLE[:40].assign(time=pd.date_range("2019-02-01", periods=40, freq=step))
    first, later = (read(rows, time_unit="year") for rows in (table[:20], table[25:]))
    t = converted(later.t[0], later.clock, first.clock)
    np.testing.assert_allclose(t, np.arange(25, 40) / (4 if step == "QE" else 12), atol=1e-9)
    assert list(first.clock.dates(t)) == list(table.time[25:])


@pytest.mark.parametrize("zone", [None, "UTC", "+05:30", "Europe/Berlin"])
def test_a_clock_survives_saving(zone):
    clock = Clock(pd.Timestamp("2024-01-31 06:00:00.25", tz=zone), "month", 0)
    restored = Clock.restored(**json.loads(json.dumps(clock.saved())))
    assert restored == clock
    assert restored.dates([6])[0] == pd.Timestamp("2024-07-31 06:00:00.25", tz=zone)


def test_the_commands_use_the_saved_clock_and_write_dates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE[:720].to_csv("first.csv", index=False)
    LATER.to_csv("later.csv", index=False)
    assert main(["fit", "first.csv", "data.time_unit=h", "degree=1", "terms=[sin(pi*t/12),cos(pi*t/12)]", "out=a"]) == 0
    assert json.loads(Path("a/model.json").read_text())["version"] == hs.__version__
    assert main(["forecast", "a", "later.csv", "horizon=24", "paths=20"]) == main(["simulate", "a", "later.csv"]) == 0
    for name, expected in {"forecast": FUTURE, "simulation": LATER}.items():
        written = pd.read_csv(f"a/{name}.csv", parse_dates=["date"])
        assert list(written.date) == list(expected.time)
        np.testing.assert_allclose(written.x, expected.x, atol=0.3)


def test_a_model_without_dates_warns_of_a_dated_history(read):
    fit, later = hs.fit(hs.Series(TABLE.x[:720], dt=0.5), **DAILY), read(LATER)
    with pytest.warns(hs.FitWarning, match="the model has no dates"):
        fit.forecast(later, later.t[0][-1:] + 1)
