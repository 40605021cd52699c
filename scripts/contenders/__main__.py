"""Time one contender on one core: python -m scripts.contenders MODULE.NAME DATA.npy SETTINGS"""

import json
import os
import re
import sys
import time
from importlib import import_module
from pathlib import Path

os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TQDM_DISABLE"], "1")
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"


def main(contender: str, data: str, settings: str) -> None:
    import numpy as np

    module, _, name = contender.rpartition(".")
    keys = json.loads(settings)
    repeats, sets, seconds, results = keys.pop("repeats", 1), np.load(data), [], []
    work = getattr(import_module(f"scripts.contenders.{module}"), name)(**keys)
    for values in [*sets] * repeats:
        began = time.process_time()
        results.append(work(values))
        seconds.append(time.process_time() - began)
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({"seconds": seconds, "MB": int(peak) / 1024, "results": results[: len(sets)]}))


main(*sys.argv[1:])
