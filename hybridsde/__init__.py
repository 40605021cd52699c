"""Learn stochastic differential equations from measured time series.

import hybridsde as hs

fit = hs.fit(hs.example("lorenz"))
print(fit)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hybridsde.errors import ConfigError, DataError, FitError, FitWarning
from hybridsde.version import __version__

if TYPE_CHECKING:
    from hybridsde.api.entry import compare, fit, load
    from hybridsde.api.fit import Fit
    from hybridsde.api.sde_module import SDEModule
    from hybridsde.data.series import Series
    from hybridsde.datasets.system import example
    from hybridsde.io.reader import read
    from hybridsde.model.physics import Physics
    from hybridsde.training.data import SDEDataModule

__all__ = [
    "ConfigError",
    "DataError",
    "Fit",
    "FitError",
    "FitWarning",
    "Physics",
    "SDEDataModule",
    "SDEModule",
    "Series",
    "__version__",
    "compare",
    "example",
    "fit",
    "load",
    "read",
]

# Loaded on first use, so that `import hybridsde` and `hybridsde --help` are quick.
_HOMES = {
    "Fit": "api.fit",
    "Physics": "model.physics",
    "SDEDataModule": "training.data",
    "SDEModule": "api.sde_module",
    "Series": "data.series",
    "compare": "api.entry",
    "example": "datasets.system",
    "fit": "api.entry",
    "load": "api.entry",
    "read": "io.reader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hybridsde' has no attribute {name!r}")
    return getattr(import_module(f"hybridsde.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
