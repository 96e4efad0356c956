"""The state of an agent's optimizers, and of its other attributes that have any."""

from typing import Any

from torch.optim import Optimizer

from framework.agent import Agent


class Trainables:
    """Make it right after the agent, while the optimizers still have their configured values."""

    def __init__(self, agent: Agent) -> None:
        # Submodules are not in `vars`; they are in the agent's own `state_dict`.
        self._parts = dict(_find(vars(agent)))
        self._configured = {
            name: part.state_dict()["param_groups"]
            for name, part in self._parts.items()
            if isinstance(part, Optimizer)
        }

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        return {"parts": parts, "configured": self._configured}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state["parts"][name])
        # Loading also brought back the old rates, which must not undo an override.
        for name, groups in self._configured.items():
            loaded = self._parts[name].param_groups
            for group, old, new in zip(loaded, state["configured"][name], groups, strict=True):
                group |= {key: value for key, value in new.items() if value != old.get(key)}


def _find(values: dict[Any, Any], prefix: str = "") -> Any:
    for name, value in values.items():
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            yield f"{prefix}{name}", value
        elif isinstance(value, dict | list | tuple) and name != "_modules":
            items = value if isinstance(value, dict) else dict(enumerate(value))
            yield from _find(items, f"{prefix}{name}.")
