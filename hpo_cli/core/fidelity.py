"""The fidelity parameter: a lower value gives a cheaper, rougher result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Fidelity:
    """The parameter `name`, whose value `maximum` is the full size."""

    name: str
    maximum: float

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> Fidelity | None:
        """Return the fidelity of `manifest`, given as plain data, or None if no parameter is marked."""
        for name, declaration in manifest.get("search_space", {}).items():
            if declaration.get("fidelity") and declaration.get("max"):
                return cls(name, declaration["max"])
        return None

    def get_size(self, params: Mapping[str, Any]) -> float:
        """Return the value in `params` as a fraction of `maximum`."""
        return float(params[self.name] / self.maximum)
