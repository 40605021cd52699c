"""Files from the laboratory: replicates, cells past a limit, and NONMEM's tables."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hybridsde as hs
from tests.observed_cases import relaxing

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def from_text(text, **keys):
        (tmp_path / "study.csv").write_text(text)
        return hs.read(tmp_path / "study.csv", **keys)

    return from_text


@settings(max_examples=30)
@given(st.integers(2, 5), st.integers(3, 60), st.sampled_from([1, 24, 0.1]), st.integers(0, 99))
def test_replicates_keep_their_times_in_any_unit(count, days, unit, seed):
    t = np.repeat(np.arange(days), count) * unit
    values = np.exp(-t / t.max() * 4) * np.random.default_rng(seed).lognormal(0, 0.05, len(t))
    np.testing.assert_array_equal(hs.Series(values, t=t).t[0], t)


def test_a_logger_that_stamps_whole_seconds_gets_its_grid_or_is_asked():
    rng = np.random.default_rng(0)
    values, t = relaxing(rng, 1000, 0.2, 1, 1), np.arange(1000) / 5
    np.testing.assert_allclose(np.diff(hs.Series(values, t=t // 1).t[0]), 0.2, rtol=1e-3)
    stamps = np.cumsum(rng.exponential(0.2, 1000)) // 1
    with pytest.raises(hs.DataError, match=r"dt=.*replicates=True"):
        hs.Series(values, t=stamps)
    np.testing.assert_array_equal(hs.Series(values, t=stamps, replicates=True).t[0], stamps)


def test_a_row_that_marks_a_step_is_no_second_measurement(read):
    series = read("t,T,Q\n0,20.9,0\n0,20.9,50\n1,21.2,50\n2,21.5,50\n", inputs="Q")
    np.testing.assert_array_equal(series.values[0][:, 0], [20.9, NAN, 21.2, 21.5])
    assert "left out 1 value" in str(series)


def test_subjects_in_the_order_of_time_are_not_taken_for_replicates(read):
    text = "t,id,x\n" + "".join(f"{t},{i},{t * i + t**2 / 7}\n" for t in range(6) for i in (1, 2, 3))
    with pytest.raises(hs.DataError, match="group='id'"):
        read(text)
    assert len(read(text, states="x").t[0]) == 18


def test_a_long_table_may_hold_replicates(read):
    series = read("t,what,value\n0,a,1\n0,a,2\n0,b,<3\n1,a,4\n1,a,4\n", long=["what", "value"])
    np.testing.assert_array_equal(series.values[0], [[1, 3], [2, NAN], [4, NAN], [4, NAN]])
    assert series.censored[0][:, 1].tolist() == [-1, 0, 0, 0]


def test_cells_carry_their_own_limits(read):
    series = read("t;c;u\n0;> 2000;1\n1;3,5;2\n2;<0,5;3\n3;≤0,25;4\n", inputs="u")
    assert (series.values[0][:, 0].tolist(), series.censored[0][:, 0].tolist()) == (
        [2000, 3.5, 0.5, 0.25],
        [1, 0, -1, -1],
    )
    with pytest.raises(hs.DataError, match="'> 2000'"):
        read("t,c,u\n0,1,> 2000\n1,2,3\n", inputs="u")
    with pytest.raises(hs.DataError, match="write that limit"):
        read("t,c\n0,1.5\n1,BLQ\n2,0.7\n")


def test_a_nonmem_table_keeps_the_order_of_its_rows(read):
    rows = ["1,0,100,.,1,1,70", "1,2,0,5.5,0,0,70", "1,2,50,0,1,1,70", "1,2,.,9,0,0,70", "1,4,0,0,0,1,70"]
    rows += ["1,0,80,0,4,1,70", "1,3,0,4,0,0,70", "2,0,90,0,1,1,60", "2,1,0,<0.1,0,0,60"]
    series = read("ID,TIME,AMT,DV,EVID,MDV,WT\n" + "\n".join(rows))
    assert (series.names, list(series.inputs), list(map(len, series.t))) == (["DV"], ["AMT", "WT"], [5, 2, 2])
    np.testing.assert_array_equal(series.values[0][:, 0], [NAN, 5.5, NAN, 9, NAN])
    np.testing.assert_array_equal(series.inputs["AMT"][0], [100, 0, 50, NAN, 0])
    assert series.censored[2][:, 0].tolist() == [0, -1]


def test_a_nonmem_table_has_two_endpoints_and_further_doses(read):
    rows = ["1,0,100,2,12,0,0", "1,12,0,0,0,1,3.5", "1,12,0,0,0,2,80", "1,30,0,0,0,1,2.5"]
    series = read("ID,TIME,AMT,ADDL,II,DVID,DV\n" + "\n".join(rows), long=["DVID", "DV"])
    assert (series.names, series.t[0].tolist()) == (["DVID_1", "DVID_2"], [0, 12, 12, 12, 24, 30])
    np.testing.assert_array_equal(series.inputs["AMT"][0], [100, 0, 0, 100, 100, 0])
    np.testing.assert_array_equal(series.values[0].T, [[NAN, 3.5, NAN, NAN, NAN, 2.5], [NAN, NAN, 80, NAN, NAN, NAN]])


def test_an_infusion_is_not_taken_for_a_bolus(read):
    with pytest.raises(hs.DataError, match="RATE is not 0"):
        read("ID,TIME,AMT,RATE,DV\n1,0,100,50,0\n1,3,0,0,4.2\n")
