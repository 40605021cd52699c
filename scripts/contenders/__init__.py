"""What `scripts.benchmark` times. Each contender takes the settings of a task, and returns the work for one array.

Imports and set-up are outside the timer; compilation is inside the first call.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Work = Callable[[np.ndarray], Any]
Terms = list[tuple[int, list[int]]]  # each as its state and its exponents

DT = 0.01
WIDTH = 100
