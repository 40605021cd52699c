"""A user's torch module, called on a model's points with rows of values in place of its parameters."""

import copy
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError, listing
from hybridsde.model.parameters import Parameter
from hybridsde.model.variables import Variables

MOST_IN_FORMULA = 64  # parameters
_FAILURES = (RuntimeError, TypeError, IndexError, ValueError, NotImplementedError)


def trained_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Collect the parameters of `module` that are not frozen, by their torch names."""
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ConfigError("The module has lazy layers without a size. Call it once before passing it.")
    return {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad and tensor.numel()}


def numbers_of(module: nn.Module) -> list[Any]:
    """List the parameters and buffers of `module` as nested lists, less those of lazy layers, which have none yet."""
    return [each.tolist() for each in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(each)]


def is_formula(module: nn.Module) -> bool:
    """Tell whether `module` is a formula in the user's units, not a network: it has few parameters and no layer."""
    count = sum(tensor.numel() for tensor in trained_tensors(module).values())
    has_layers = any(isinstance(each, nn.Linear) for each in module.modules())
    return count == 0 or (count <= MOST_IN_FORMULA and not has_layers)


def is_plain_stack(module: nn.Module) -> bool:
    """Tell whether `module` is torch's own layers in a row, all trainable, from an affine one to an affine one."""
    layers = [each for each in module.modules() if type(each) is not nn.Sequential]
    is_torchs = all(type(each).__module__.startswith("torch.nn.modules.") for each in layers)
    has_ends = bool(layers) and all(type(each) is nn.Linear for each in (layers[0], layers[-1]))
    return is_torchs and has_ends and all(each.requires_grad for each in module.parameters())


def entry_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """Name each number of a parameter: by its torch name, with an index if it holds several, as in `w[0,1]`."""
    indices = list(np.ndindex(*shape))
    return [name] if len(indices) == 1 else [f"{name}[{','.join(map(str, index))}]" for index in indices]


def trainable_values(module: nn.Module) -> dict[str, float]:
    """Collect the numbers of a physics module that are to be fitted, by name."""
    tensors = trained_tensors(module)
    count = sum(tensor.numel() for tensor in tensors.values())
    if not count:
        raise ConfigError("The physics module has nothing to train. Give it an nn.Parameter, or leave trainable out.")
    if count > MOST_IN_FORMULA:
        raise ConfigError(
            f"The physics module has {count:,} parameters, and at most {MOST_IN_FORMULA} can each be estimated. "
            "Freeze some with requires_grad_(False), or give the module as network=."
        )
    pairs = (zip(entry_names(name, each.shape), each.flatten().tolist(), strict=True) for name, each in tensors.items())
    return dict(itertools.chain(*pairs))


def filled_copy(module: nn.Module, weights: Mapping[str, Array], trained: Sequence[str], role: str) -> nn.Module:
    """Copy `module` with a saved model's `weights`, and freeze all but the `trained` parameters."""
    module = _frozen_copy(module, role)
    state = module.state_dict()
    for name in sorted(state.keys() | weights.keys()):
        # A saved number has one axis.
        if name not in state or name not in weights or (state[name].shape or (1,)) != (weights[name].shape or (1,)):
            raise ConfigError(
                f"This {role} module is not built like the one that the model was fitted with: it differs in "
                f"{name!r}. Pass a module of the same class and sizes."
            )
    module.load_state_dict({name: torch.tensor(weights[name]).view(own.shape) for name, own in state.items()})
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name in trained)
    return module


class UserModule(nn.Module):
    """A copy of a user's module in evaluation mode, from points (..., variables) to (..., d).

    The module is called as `f(t, h)` if it has that method, and else as `module(h)`, `module(t, h)` or
    `module(t, h, u)`, by the arguments that it needs. `t` is (n, 1), `h` is (n, d) and `u` is (n, inputs). A module of
    one argument that is too wide for `h` gets `h` and `u` side by side.

    Args:
        role: the option that it was given as, for messages.
        double: whether to run it in double precision, if it can.

    Attributes:
        shapes: of the parameters that were not frozen. Rows of values list their numbers in this order.
        like: an empty tensor in the precision that the module runs in.
    """

    like: Tensor

    def __init__(self, module: nn.Module, variables: Variables, role: str, double: bool) -> None:
        super().__init__()
        self.variables, self.role, self.own_precision = variables, role, _precision(module)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in trained_tensors(module).items()}
        arguments = inspect.signature(module.forward).parameters.values()
        arity = sum(argument.default is argument.empty for argument in arguments)
        has_f = callable(f := getattr(module, "f", None)) and not isinstance(f, nn.Module)
        usual = "f" if has_f else {1: "h", 2: "th"}.get(arity, "thu")
        calls = [usual, "hu"] if usual == "h" and variables.inputs else [usual]
        self._settle(module, calls, [True, False] if double else [False])

    def _settle(self, module: nn.Module, calls: list[str], doubles: list[bool]) -> None:
        """Keep the first way of calling `module` that works. If none does, raise for its own precision's first."""
        points = torch.linspace(0.5, 1, 3 * len(self.variables.names), dtype=torch.float64).view(3, -1)
        errors = []
        for double, self.call in itertools.product(doubles, calls):
            self.module = _frozen_copy(module, self.role)
            self.register_buffer("like", torch.empty(0, dtype=self.own_precision), persistent=False)
            if double:
                self.double()
            try:
                with torch.no_grad():
                    self._checked(points)
                return
            except ConfigError as error:
                errors.append(error)
        raise errors[-len(calls)]

    def in_double(self) -> Self:
        """Make a copy that runs in double precision, if the module can."""
        other = copy.deepcopy(self)
        other._settle(self.module, [self.call], [True, False])  # noqa: SLF001
        return other

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Apply `fn` also to the tensors that the user keeps as plain attributes, which torch would leave behind."""
        for owner in self.module.modules():
            plain = {name: value for name, value in vars(owner).items() if isinstance(value, Tensor)}
            vars(owner).update({name: fn(value) for name, value in plain.items()})
        return super()._apply(fn, recurse)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode: a drift must be a function, so dropout is off and batch statistics are fixed."""
        return super().train(False)

    @property
    def uses_time(self) -> bool:
        """Whether the module is given t."""
        return self.call in ("f", "th", "thu")

    @property
    def reads(self) -> list[str]:
        """The names of the variables that the module is given."""
        variables = self.variables
        return [*variables.states, *variables.inputs * ("u" in self.call), *variables.names[-1:] * self.uses_time]

    @property
    def sizes(self) -> list[int]:
        """How many numbers of a row of values each parameter takes."""
        return [int(np.prod(shape)) for shape in self.shapes.values()]

    @property
    def names(self) -> list[str]:
        """A name for each number in a row of values."""
        return [entry for name, shape in self.shapes.items() for entry in entry_names(name, shape)]

    def values(self) -> Tensor:
        """Flatten the module's own parameters into one row of values."""
        own = [self.module.get_parameter(name).detach().flatten() for name in self.shapes]
        return torch.cat(own) if own else torch.empty(0)

    def assign(self, values: Tensor) -> None:
        """Write a row of values into the module."""
        for name, tensor in self._split(values.detach()).items():
            self.get_parameter(name).detach().copy_(tensor)

    def forward(self, points: Tensor) -> Tensor:
        """Evaluate the module at its own parameters."""
        found = self._checked(points.reshape(-1, points.shape[-1]))
        return found.to(points.dtype).reshape(*points.shape[:-1], -1)

    def function(self, values: Tensor) -> Callable[[Tensor], Tensor]:
        """Make the function from points (draws, n, variables) to (draws, n, d), for `values` (draws or 1, values)."""
        if not self.shapes:
            return self
        stacked = self._split(values)

        def one(tensors: Mapping[str, Tensor], points: Tensor) -> Tensor:
            return functional_call(self, dict(tensors), (points,))

        if len(values) > 1 and self._can_batch(one, stacked):
            return lambda points: vmap(one)(stacked, points)
        rows = [{name: tensor[i] for name, tensor in stacked.items()} for i in range(len(values))]
        if len(rows) == 1:
            return lambda points: one(rows[0], points)
        return lambda points: torch.stack([one(*each) for each in zip(rows, points, strict=True)])

    def _can_batch(self, one: Callable[..., Tensor], stacked: dict[str, Tensor]) -> bool:
        """Tell whether `vmap` can run the module. It cannot where the code branches on a value, or writes in place."""
        if not hasattr(self, "_batches"):
            two = {name: tensor[:2].detach() for name, tensor in stacked.items()}
            try:
                vmap(one)(two, next(iter(two.values())).new_ones(2, 3, len(self.variables.names)))
                self._batches = True
            except (ConfigError, *_FAILURES):
                self._batches = False
        return self._batches

    def _split(self, values: Tensor) -> dict[str, Tensor]:
        blocks = values.split(self.sizes, dim=-1)
        return {
            f"module.{name}": block.reshape((*values.shape[:-1], *shape)).to(self.module.get_parameter(name).dtype)
            for (name, shape), block in zip(self.shapes.items(), blocks, strict=True)
        }

    def _checked(self, rows: Tensor) -> Tensor:
        d, rows = len(self.variables.states), rows.to(self.like.dtype)
        h, u, t = rows[:, :d], rows[:, d:-1], rows[:, -1:]
        arguments = {"f": (t, h), "h": (h,), "hu": (rows[:, :-1],), "th": (t, h), "thu": (t, h, u)}[self.call]
        try:
            found = (self.module.f if self.call == "f" else self.module)(*arguments)  # type: ignore[operator]
        except _FAILURES as error:
            raise ConfigError(f"The {self.role} module failed on states of shape {tuple(h.shape)}: {error}") from error
        if getattr(found, "shape", None) != h.shape:
            wanted = "one entry of G's diagonal" if self.role == "noise" else "one drift"
            raise ConfigError(
                f"The {self.role} module returned {getattr(found, 'shape', type(found))} for states of shape "
                f"{tuple(h.shape)}. Return {wanted} for each state."
            )
        if h.dtype == torch.float64 != found.dtype and self.like.dtype != self.own_precision:
            raise ConfigError(f"The {self.role} module does not keep double precision.")
        return found


def _precision(module: nn.Module) -> torch.dtype:
    tensors = [*module.parameters(), *module.buffers(), *vars(module).values()]
    dtypes = [tensor.dtype for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_floating_point()]
    return dtypes[0] if dtypes else torch.get_default_dtype()


def _frozen_copy(module: nn.Module, role: str) -> nn.Module:
    try:
        return copy.deepcopy(module).requires_grad_(False).eval().cpu()
    except (RuntimeError, TypeError) as error:
        raise ConfigError(
            f"The {role} module cannot be copied: {error} Compute what depends on its parameters inside forward."
        ) from error


class ExternalDrift(nn.Module):
    """γ ∘ r for a user's module, or for the `HybridSDE` of an earlier fit.

    Args:
        parameters: one for each number of the module's own, if it is trainable; else none.
    """

    gamma: Tensor
    given: Tensor

    def __init__(
        self, module: nn.Module, variables: Variables, gamma: Array, parameters: Sequence[Parameter] = ()
    ) -> None:
        super().__init__()
        self.is_fitted = isinstance(own := getattr(module, "variables", None), Variables)
        if isinstance(own, Variables) and own != variables:
            raise ConfigError(
                f"The physics was fitted to {listing(own.names[:-1])}, but the data has "
                f"{listing(variables.names[:-1])}. Give the states and inputs the same names and order."
            )
        source: Any = (
            _frozen_copy(module, "physics") if self.is_fitted else UserModule(module, variables, "physics", True)
        )
        self.source = source
        self.free = [place for place, parameter in enumerate(parameters) if parameter.sd > 0]
        if self.free and source.like.dtype != torch.float64:
            raise ConfigError(
                "Trainable physics must also work in double precision, but this module does not. Hold its constants "
                "as attributes or buffers, or make them with h.new_tensor(...)."
            )
        means = torch.tensor([parameter.mean for parameter in parameters], dtype=torch.float64)
        if parameters:
            source.assign(means)
        self.register_buffer("given", means, persistent=False)
        self.register_buffer("gamma", torch.tensor(gamma, dtype=torch.float64), persistent=False)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode."""
        return super().train(False)

    def function(self, values: Tensor) -> Callable[[Tensor], Tensor]:
        """Make the function from points (draws, n, variables) to drifts (draws, n, d).

        `values` are the free ones, (draws or 1, free).
        """
        source: Any = self._of_fit if self.is_fitted else self.source
        if self.free:
            rows = self.given.repeat(len(values), 1)
            rows[:, self.free] = values
            source = self.source.function(rows)
        return lambda points: source(points) * self.gamma.to(points.dtype)

    def _of_fit(self, points: Tensor) -> Tensor:
        return self.source.drift(points.flatten(0, -2)).reshape(*points.shape[:-1], -1)

    @torch.no_grad()
    def at(self, points: Array, values: Array) -> Array:
        """Evaluate the drift (d, n) at points (variables, n)."""
        return self.function(torch.tensor(values)[None])(torch.tensor(points.T, dtype=torch.float64)[None])[0].numpy().T

    def slopes_at(self, points: Array, values: Array) -> Array:
        """Differentiate the drift by each free value. Returns (d, free, n)."""
        if not self.free:
            return np.empty((len(self.gamma), 0, points.shape[1]))
        with torch.inference_mode(False), torch.enable_grad():
            row = torch.tensor(values, requires_grad=True)
            drift = self.function(row[None])(torch.tensor(points.T, dtype=torch.float64)[None])[0]
            # The gradient is linear in `weights`, and its own gradient by them is a column of the Jacobian.
            weights = torch.zeros_like(drift, requires_grad=True)
            (pulled,) = torch.autograd.grad(drift + 0 * row.sum(), row, weights, create_graph=True)
            columns = [torch.autograd.grad(entry, weights, retain_graph=True)[0] for entry in pulled]
        return torch.stack(columns).permute(2, 0, 1).numpy()
