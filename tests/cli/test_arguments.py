import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridsde.cli.arguments import quoted, rewrite
from hybridsde.cli.config import configs


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("terms=[sin(x),max(x, 0),x^2,θ]", {"terms": ["sin(x)", "max(x, 0)", "x^2", "θ"]}),
        ("terms=sin(x),cos(x)", {"terms": ["sin(x)", "cos(x)"]}),
        ("terms=['x*y']", {"terms": ["x*y"]}),
        ("keep.y=[x,1]", {"keep": {"y": ["x", 1]}}),
        ("keep={y:[x*z]}", {"keep": {"y": ["x*z"]}}),
        ("data.time=-1", {"data": {"time": -1}}),
        ("data.time=Time (s)", {"data": {"time": "Time (s)"}}),
        ("data.group=no", {"data": {"group": "no"}}),
        ("physics.parameters.k=(1, 1e-3)", {"physics": {"parameters": {"k": [1, 1e-3]}}}),
        ("out=007", {"out": "007"}),
        ("out=${oc.env:HOME}", {"out": "${oc.env:HOME}"}),
    ],
)
def test_what_is_typed_arrives(argument, expected):
    overrides = rewrite([argument]).overrides
    assert configs("fit", overrides) == [expected]
    assert rewrite(overrides).overrides == overrides


@settings(max_examples=40)
@given(st.text("a é,()='\"~^[]{}\\:", min_size=1, max_size=8))
def test_any_path_arrives(path):
    assert configs("fit", [f"++data.path={quoted(path)}"]) == [{"data": {"path": path}}]


def test_a_sweep_with_the_flag_anywhere():
    _, overrides, multirun = rewrite(["seed=0,1", "--multirun", "terms=[sin(x),x],[x]"])
    assert multirun
    assert [(job["seed"], len(job["terms"])) for job in configs("fit", overrides)] == [
        (0, 2),
        (0, 1),
        (1, 2),
        (1, 1),
    ]
