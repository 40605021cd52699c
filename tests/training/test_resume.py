import os
import signal
import sys
import time

import pytest
import torch
from safetensors.numpy import load_file

from hybridsde.cli.main import main
from tests.processes import forked

ARGUMENTS = ["fit", "data=van_der_pol", "data.n=1500", "model=neural", "network.width=8", "trainer.max_steps=200"]


def weights(folder):
    """The saved ones, and the last: so short a run may keep those that it started with."""
    last = {name: tensor.numpy() for name, tensor in torch.load(folder / "checkpoint.ckpt")["state_dict"].items()}
    return {name: array.tobytes() for name, array in (load_file(folder / "weights.safetensors") | last).items()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert main([*ARGUMENTS, f"out={folder}"]) == 0
    return folder


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_stopped_run_resumes_to_the_same_weights(unbroken, tmp_path, capsys, stop, code):
    def command():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit it ignored
        sys.exit(main([*ARGUMENTS, f"out={tmp_path}"]))

    process = forked(command)
    while not (tmp_path / "checkpoint.ckpt").exists() and process.is_alive():
        time.sleep(0.01)
    os.kill(process.pid, stop)
    process.join()
    assert process.exitcode == code
    assert not (tmp_path / "model.json").exists()
    assert main([*ARGUMENTS, f"out={tmp_path}"]) == 0
    assert "Resuming" in capsys.readouterr().err
    assert weights(tmp_path) == weights(unbroken)


def test_a_finished_run_repeats_without_change(unbroken):
    before = weights(unbroken), (unbroken / "metrics.json").read_text()
    assert main([*ARGUMENTS, f"out={unbroken}"]) == 0
    assert (weights(unbroken), (unbroken / "metrics.json").read_text()) == before
