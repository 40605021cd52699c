import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import hybridsde as hs
from hybridsde.datasets.mocap.acclaim import joint_positions, read_amc, read_asf
from hybridsde.datasets.mocap.animation import animate

SKELETON = """\
# The forearm's axes are turned, so that its rx is about the world's y.
:units
  angle deg
:root
  order TX TY TZ RX RY RZ
  axis XYZ
  position 0 0 0
  orientation 0 0 0
:bonedata
  begin
    name forearm
    direction 1 0 0
    length 3
    axis 0 0 90 XYZ
    dof rx
    limits (-10.0 170.0)
  end
  begin
    name arm
    direction 1 0 0
    length 2
    axis 0 0 0 XYZ
    dof ry rz
  end
:hierarchy
  begin
    root arm
    arm forearm
  end
"""
MOTION = """\
:DEGREES
1
root 1 2 3 0 0 0
arm 0 0
forearm 90
2
root 0 0 0 0 0 90
arm 0 0
forearm 0
3
root 0 0 0 0 0 0
arm 90 90
forearm 0
"""


def written(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_joints_are_where_the_right_hand_rule_puts_them(tmp_path, line_end):
    skeleton = read_asf(written(tmp_path, "a.asf", SKELETON.replace("\n", line_end)))
    ends = joint_positions(skeleton, read_amc(written(tmp_path, "a.amc", MOTION.replace("\n", line_end))))
    np.testing.assert_allclose(ends["arm"], [[3, 2, 3], [0, 2, 0], [0, 0, -2]], atol=1e-12)
    np.testing.assert_allclose(ends["forearm"], [[3, 2, 0], [0, 5, 0], [0, 0, -5]], atol=1e-12)


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 3), min_size=1, max_size=5))
def test_numbers_are_read_exactly(tmp_path_factory, frames):
    text = "".join(f"{k}\nroot {a!r} {b!r}\n\nhead {c!r} # nods\n" for k, (a, b, c) in enumerate(frames, 1))
    motion = read_amc(written(tmp_path_factory.getbasetemp(), "any.amc", text))
    assert np.hstack([motion["root"], motion["head"]]).tolist() == list(map(list, frames))


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_amc, MOTION[:-10], "Frame 3 .* 'forearm'"),
        (read_amc, MOTION.replace("arm 90 90", "arm 90 x"), "Line 12"),
        (read_amc, MOTION.replace("DEGREES", "RADIANS"), "radians"),
        (read_amc, "", "no frames"),
        (read_asf, SKELETON.replace("length 3", ""), "length"),
        (read_asf, SKELETON.replace("arm forearm", "arm arm"), "'arm'"),
        (read_asf, MOTION, "ASF"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, read, text, message):
    with pytest.raises(hs.DataError, match=message):
        read(written(tmp_path, "file", text))


def test_the_animation_moves(tmp_path):
    motion = {bone: rows.repeat(6, axis=0) for bone, rows in read_amc(written(tmp_path, "a.amc", MOTION)).items()}
    animate(read_asf(written(tmp_path, "a.asf", SKELETON)), {"a": motion, "b": motion}, tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as picture:
        assert picture.n_frames == 3


def test_a_real_foot_stands_still_while_it_is_on_the_ground(real_data):
    ends = joint_positions(read_asf(real_data / "cmu/35/35.asf"), read_amc(real_data / "cmu/35/35_01.amc"))
    foot, root = (np.linalg.norm(np.diff(ends[bone][::12], axis=0), axis=1) for bone in ("lfoot", "root"))
    assert np.quantile(foot, 0.3) < 0.1 * root.mean()


def test_commas_and_parentheses_are_white_space(tmp_path):
    marked = SKELETON.replace("direction 1 0 0", "direction (1, 0, 0)").replace("ry rz", "ry,rz")
    skeleton = read_asf(written(tmp_path, "a.asf", marked))
    ends = joint_positions(skeleton, read_amc(written(tmp_path, "a.amc", MOTION.replace("1 2 3", "(1,2,3),"))))
    np.testing.assert_allclose(ends["forearm"], [[3, 2, 0], [0, 5, 0], [0, 0, -5]], atol=1e-12)
