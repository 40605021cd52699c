"""Learn how the pancreas answers glucose, from half of 117 subjects, and test that on the other half.

    python c_peptide.py c_peptide.csv

The measurements are those of Ohashi et al. (2018), as prepared by de Rooij, van Riel and O'Donovan (2025) in
github.com/Computational-Biology-TUe/conditional-ude. The file has a row for each subject and time, with C-peptide `c`
in nM, the `rise` of glucose above its start in mM, and each subject's first value `c0` and rates `k0`, `k1` and `k2`.
"""

import sys

import numpy as np
import pandas as pd

import hybridsde as hs

INPUTS = ["rise", "c0", "k0", "k1", "k2"]
subjects = [rows for _, rows in pd.read_csv(sys.argv[1]).groupby("subject")]


def series_of(some: list[pd.DataFrame]) -> hs.Series:
    inputs = {name: [rows[name].to_numpy() for rows in some] for name in INPUTS}
    return hs.Series([rows[["c"]].to_numpy() for rows in some], t=[rows.t for rows in some], names=["c"], inputs=inputs)


def fitted(physics: hs.Physics) -> hs.Fit:
    """Fit one half of the subjects, who differ in the physics' one parameter."""
    experiment = {"hidden": ["y"], "initial": {"c": "c0", "y": "k2*c0/k1"}, "noise": "none", "error": "normal"}
    return hs.fit(seen, model="physics", physics=physics, vary=list(physics.parameters), **experiment)


def with_production(production: str, name: str, functions: dict | None = None) -> hs.Physics:
    return hs.Physics(
        equations, {name: None}, bounds={name: (0, None)}, definitions={"P": production}, functions=functions
    )


seen, unseen = series_of(subjects[::2]), series_of(subjects[1::2])
equations = {"c": "-(k0 + k2)*c + k1*y + k0*c0 + P", "y": "k2*c - k1*y"}
physics = hs.Physics(
    equations,
    parameters={"a": None},
    bounds={"a": (0, None)},
    definitions={"P": "a*f(rise)"},
    functions={"f": {"positive": True, "through": {0: 0}}},  # no production without a rise
)
fits = {
    "published": fitted(with_production("1.78*max(rise, 0)/(max(rise, 0) + k)", "k")),
    "a*f(rise)": fitted(physics),
    "f(rise, b)": fitted(with_production("f(rise, b)", "b", {"f": {"positive": True, "through": {0: 0}}})),
}
fits["distilled"] = fits["a*f(rise)"].distill()

for name, fit in fits.items():
    paths = fit.smooth(unseen).mean  # each subject is placed by its own rows
    squares = [np.sum((path[:, 0] - values[:, 0]) ** 2) for path, values in zip(paths, unseen.values, strict=True)]
    print(fit, f"{name}: the other subjects' squared error is {np.mean(squares):.3f}.\n", sep="\n")
