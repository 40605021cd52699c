"""From the options that a user gives to `Options`: what they only refer to is loaded here, and nowhere else."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybridsde.api import storage
from hybridsde.api.options import Options
from hybridsde.errors import require_known
from hybridsde.model.physics import Physics


def resolve_options(given: Mapping[str, Any]) -> Options:
    """Check the keywords of `hs.fit`, or the keys of a command, and load the model that `physics.run` names."""
    given = dict(given)
    if isinstance(physics := given.get("physics"), Mapping) and "run" in physics:
        require_known("key of the physics", physics, ["run", "gamma"])
        saved = storage.load(Path(str(physics["run"])).expanduser(), None)
        given["physics"] = Physics(saved.model.new_sde(), gamma=physics.get("gamma"))
    return Options.of(given)
