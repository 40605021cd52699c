"""The saved form of a model: its structure in `model.json`, its numbers in `weights.safetensors`."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from hybridsde.api.fit_info import FitInfo
from hybridsde.api.result import FitResult
from hybridsde.api.sampled import Sampled
from hybridsde.api.saved_files import read_files, write_files
from hybridsde.arrays import Array
from hybridsde.errors import ConfigError
from hybridsde.model.equations import Drift, Equations, Term
from hybridsde.model.formulas import Parameter
from hybridsde.model.model import Model
from hybridsde.model.noise import Noise
from hybridsde.model.noise_law import Law, LawForm
from hybridsde.model.physics import KnownDrift, Physics
from hybridsde.model.variables import Variables
from hybridsde.symbolic.notation import to_text
from hybridsde.symbolic.parser import parse

if TYPE_CHECKING:
    from hybridsde.model.codec import Codec
    from hybridsde.model.network import Network

FORMAT = 2
_NOISE_ARRAYS = [field.name for field in fields(Noise) if field.name not in ("kind", "law")]
_LAW_ARRAYS = ["values", "covariance", "floor"]
_SAMPLED_ARRAYS = ["samples", "diverging", "inclusion"]
_PLAIN_FIELDS = ["step", "held_inputs", "euler_step"]


def save(folder: Path, result: FitResult, overwrite: bool) -> None:
    model, record, sampled = result.model, result.info, result.draws
    structure = {"format": FORMAT, **_describe(model), "record": asdict(record)}
    arrays = _arrays(model, record)
    if sampled:
        structure["posterior"] = {
            "terms": sampled.terms,
            "seed": sampled.seed,
            "model": _describe_fitted(sampled.equations),
        }
        drawn = _fitted_arrays(sampled.equations) | {name: getattr(sampled, name) for name in _SAMPLED_ARRAYS}
        arrays |= {f"posterior.{name}": array for name, array in drawn.items()}
    weights = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    write_files(folder, structure, weights, overwrite)


def load(folder: Path, module: Any) -> FitResult:
    structure, weights = read_files(folder, FORMAT)
    arrays, record = safetensors.numpy.load(weights), FitInfo(**structure["record"])
    variables = Variables.of(*(structure[key] for key in ("measured", "inputs", "order", "hidden")))
    known = KnownDrift(_physics(structure["physics"], module), variables)
    if known.external and not np.allclose(_probe(known, record), arrays["module_probe"], 1e-4, 0, equal_nan=True):
        raise ConfigError(
            "This physics gives another drift than the one that the model was fitted with. Pass that one."
        )
    network = structure["network"] and _network(structure["network"], arrays)
    codec = _codec(structure["codec"], arrays) if structure.get("codec") else None
    model = Model(_equations(structure, arrays, known), network, codec)
    draws = _sampled(structure["posterior"], arrays, known) if "posterior" in structure else None
    return FitResult(model, record, draws=draws)


def _equations(structure: dict[str, Any], arrays: dict[str, Array], known: KnownDrift) -> Equations:
    variables, law = known.variables, None
    terms = [Term(variables.states.index(state), parse(text, variables.names)) for state, text in structure["terms"]]
    if structure.get("law"):  # format 1 has none
        law = Law(_law_form(structure["law"], variables), **{name: arrays[f"law.{name}"] for name in _LAW_ARRAYS})
    noise = Noise(structure["noise"], law=law, **{name: arrays[f"noise.{name}"] for name in _NOISE_ARRAYS})
    plain = {name: structure[name] for name in _PLAIN_FIELDS}
    return Equations(Drift(known, terms), arrays["values"], arrays["covariance"], noise, arrays["extent"], **plain)


def _sampled(structure: dict[str, Any], arrays: dict[str, Array], known: KnownDrift) -> Sampled:
    own = {name.removeprefix("posterior."): array for name, array in arrays.items() if name.startswith("posterior.")}
    equations = _equations(structure["model"], own, known)
    return Sampled(equations, structure["terms"], structure["seed"], *(own[name] for name in _SAMPLED_ARRAYS))


def _describe(model: Model) -> dict[str, Any]:
    known = model.equations.drift.known
    physics = known.physics and known.physics._arguments()
    return {
        **{key: getattr(known.variables, key) for key in ("measured", "inputs", "order", "hidden")},
        "physics": physics | {"equations": None} if physics and known.external else physics,
        "network": model.network and {"sizes": model.network.sizes, "fades": model.network.fades},
        "codec": model.codec and model.codec.arguments(),
        **_describe_fitted(model.equations),
    }


def _describe_fitted(equations: Equations) -> dict[str, Any]:
    drift = equations.drift
    return {
        "terms": [[drift.variables.states[term.state], to_text(term.expression)] for term in drift.terms],
        "noise": equations.noise.kind,
        "law": equations.noise.law and _describe_law(equations.noise.law.form),
        **{name: getattr(equations, name) for name in _PLAIN_FIELDS},
    }


def _describe_law(form: LawForm) -> dict[str, Any]:
    """JSON has no infinity, so a parameter lists only what differs from a free one."""
    parameters = [
        {key: value for key, value in asdict(p).items() if value not in (np.inf, -np.inf)} for p in form.parameters
    ]
    return {"rows": list(map(to_text, form.rows)), "parameters": parameters}


def _law_form(described: dict[str, Any], variables: Variables) -> LawForm:
    parameters = [Parameter(**each) for each in described["parameters"]]
    names = [*variables.names, *(parameter.name for parameter in parameters)]
    return LawForm([parse(text, names) for text in described["rows"]], parameters, variables)


def _fitted_arrays(equations: Equations) -> dict[str, Array]:
    arrays = {"values": equations.values, "covariance": equations.covariance, "extent": equations.extent}
    arrays |= {f"noise.{name}": getattr(equations.noise, name) for name in _NOISE_ARRAYS}
    return arrays | {f"law.{name}": getattr(equations.noise.law, name) for name in _LAW_ARRAYS if equations.noise.law}


def _arrays(model: Model, record: FitInfo) -> dict[str, Array]:
    equations, arrays = model.equations, _fitted_arrays(model.equations)
    for part, module in {"network": model.network, "codec": model.codec}.items():
        arrays |= {f"{part}.{name}": tensor.numpy() for name, tensor in (module.state_dict() if module else {}).items()}
    if equations.drift.known.external:
        arrays["module_probe"] = _probe(equations.drift.known, record)
    return arrays


def _probe(known: KnownDrift, record: FitInfo) -> Array:
    """The drift of a physics module near the data's first row, by which to know the module again."""
    point = np.array([*record.start, *[1.0] * len(known.variables.inputs), record.start_time])
    return known(np.column_stack([point, point * np.linspace(0.9, 0.7, len(point)) + 0.1]), np.empty(0))


def _physics(arguments: dict[str, Any] | None, module: Any) -> Physics | None:
    if arguments is None or arguments["equations"] is not None:
        return Physics(**arguments) if arguments else None
    physics = Physics(module.module if isinstance(module, Physics) else module, gamma=arguments["gamma"])
    if physics.module is None:
        raise ConfigError("This model's physics is a torch module. Pass it again: hs.load(folder, physics=module).")
    return physics


def _network(shape: dict[str, Any], arrays: dict[str, Array]) -> "Network":
    from hybridsde.model.network import Network  # torch is slow to import

    return _filled(Network(**shape), "network", arrays)


def _codec(shape: dict[str, Any], arrays: dict[str, Array]) -> "Codec":
    from hybridsde.model.codec import Codec

    return _filled(Codec(**shape), "codec", arrays)


def _filled(module: Any, part: str, arrays: dict[str, Array]) -> Any:
    module.load_state_dict({key: own.new_tensor(arrays[f"{part}.{key}"]) for key, own in module.state_dict().items()})
    return module
