"""A whole model: its equations, and its network and codec if it has them."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from hybridsde.arrays import Array
from hybridsde.model.equations import Equations
from hybridsde.model.variables import Variables

if TYPE_CHECKING:
    from hybridsde.model.codec import Codec
    from hybridsde.model.network import Network
    from hybridsde.model.sde import HybridSDE
    from hybridsde.model.vector_field import VectorField


@dataclass(frozen=True)
class Model:
    """torch is slow to import, so it is loaded only for a model that needs it."""

    equations: Equations
    network: "Network | None" = None
    codec: "Codec | None" = None

    @property
    def variables(self) -> Variables:
        return self.equations.drift.variables

    @property
    def measured(self) -> tuple[str, ...]:
        """The columns of its data."""
        return self.codec.channels if self.codec else self.variables.measured

    @property
    def is_symbolic(self) -> bool:
        """Whether the compiled solvers can run it."""
        return self.network is None and self.equations.drift.known.external is None

    @property
    def uses_time(self) -> bool:
        return self.equations.drift.uses_time or bool(
            self.network and self.network.sizes[0] == len(self.variables.names)
        )

    def new_sde(self) -> "HybridSDE":
        from hybridsde.model.codec import LatentSDE
        from hybridsde.model.sde import HybridSDE

        if self.codec:
            return LatentSDE(self.equations, self.network, self.codec)
        return HybridSDE(self.equations, self.network)

    @cached_property
    def sde(self) -> "HybridSDE":
        """A frozen module, for evaluation."""
        return self.new_sde().requires_grad_(False)

    def drift(self, points: Array) -> Array:
        """Array (d, n) from points (variables, n), at the means."""
        if self.network is None:
            return self.equations.drift(points, self.equations.values)
        return self._field(self.sde.noise.new_tensor(points.T)[None])[0].numpy().T

    @cached_property
    def _field(self) -> "VectorField":
        return self.sde.field()
