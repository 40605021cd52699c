import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import hybridsde as hs
from tests.cases import FINDINGS, blurred, exact_ou, sampled
from tests.model.test_module_physics import Spring
from tests.training.test_user_modules import perceptron

PROGRAM = """
import json, os, sys
import hybridsde as hs
from tests.cases import exact_ou

trainer = {"devices": 2, "max_steps": 100}
fit = hs.fit(exact_ou(n=4000), model="neural", network={"width": 8}, trainer=trainer, out="run")
with open(f"rank{os.environ.get('LOCAL_RANK', 0)}.json", "w") as file:
    json.dump(fit.drift([-0.5, 0.5]).ravel().tolist(), file)
"""


def test_two_processes_learn_what_one_does_and_write_once(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, check=True, capture_output=True)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second == hs.load(tmp_path / "run").drift([-0.5, 0.5]).ravel().tolist()
    assert len(list(tmp_path.glob("run/events*.training"))) == 1
    alone = hs.fit(exact_ou(n=4000), model="neural", network={"width": 8}, trainer={"max_steps": 100})
    difference = np.abs(alone.drift([-0.5, 0.5]).ravel() - first)
    assert np.all((difference > 0) & (difference < 0.1))  # other batches, and the drift's standard error on this data


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.filterwarnings(FINDINGS)
@pytest.mark.parametrize(
    ("sd", "options"),
    [
        (0, {"model": "neural"}),
        (0, {"model": "neural", "rollout": "sampled", "objective": "empirical_bayes", "noise": "state"}),
        (0, {"model": "neural", "noise": "full", "solver": "torchsde"}),
        (0.05, {"model": "hybrid", "degree": 1, "physics": hs.Physics({"x": "k*y"}, {"k": (1, 0.2)})}),
    ],
)
def test_a_gpu_learns_what_the_cpu_does(sd, options, tmp_path):
    series = sampled({"x": "y", "y": "-x - y + sin(3*x)"}, noise=[0.3, "0.6 + 0.2*x**2"], n=3000, dt=0.05)
    series, states = blurred(series, sd), series.values[0][::50]
    cpu = hs.fit(series, trainer={"max_steps": 100}, **options)
    hs.fit(series, trainer={"max_steps": 100, "accelerator": "gpu"}, out=tmp_path, **options)
    difference = hs.load(tmp_path).drift(states) - cpu.drift(states)
    assert np.sqrt(np.mean(difference**2)) < 0.05 * np.sqrt(np.mean(cpu.drift(states) ** 2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.filterwarnings(FINDINGS)
@pytest.mark.parametrize("sd", [0, 0.05])
def test_a_gpu_trains_a_users_modules_as_the_cpu_does(sd):
    series = blurred(sampled({"x": "v", "v": "-4*x - 2*tanh(3*v)"}, noise=[0.3, 1], n=1000, dt=0.05), sd)
    spring, states = Spring(), series.values[0][::50]
    spring.offset = torch.zeros(2)  # a plain tensor, which torch itself would leave on the CPU
    spring.register_forward_hook(lambda module, _, drift: drift + module.offset)
    options = {"model": "neural", "physics": hs.Physics(spring, trainable=True), "network": perceptron(2)}
    options |= {"noise": perceptron(2), "measurement_sd": sd} if sd else {}
    cpu, gpu = (hs.fit(series, trainer={"max_steps": 60, "accelerator": each}, **options) for each in ("cpu", "gpu"))
    for part in ("drift", "diffusion"):
        expected, found = (getattr(fit, part)(states) for fit in (cpu, gpu))
        assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
