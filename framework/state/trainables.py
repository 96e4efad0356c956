"""Saves the parts of an agent that its own `state_dict` leaves out, such as optimizers.

It also warns of networks that no optimizer trains.
"""

import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from framework.state.stateful import has_state_dict, list_briefly

log = logging.getLogger(__name__)

_PACKAGES_NOT_SEARCHED = {*sys.stdlib_module_names, "torch", "numpy", "gymnasium", "framework"} - {
    "types"
}
_reported = WeakKeyDictionary[nn.Module, set[str]]()  # each agent's untrained parameters


class Trainables:
    """Saves and loads an agent's parts: whatever it holds that has a `state_dict` of its own.

    Make it right after the agent, while the optimizers still have their configured values.
    """

    def __init__(self, agent: nn.Module) -> None:
        parts, parameter_ids = _search(agent)
        self._agent, self._initial_names = agent, set(parts)
        self._configured = {
            name: part.state_dict()["param_groups"]
            for name, part in parts.items()
            if isinstance(part, Optimizer)
        }
        self._learnt_at_first = _which_learn(agent)
        _check_optimizers(agent, parts, parameter_ids)

    def state_dict(self) -> dict[str, Any]:
        parts, parameter_ids = _search(self._agent)
        _check_optimizers(self._agent, parts, parameter_ids)  # an update may replace a network
        switched = dict(_which_learn(self._agent).items() - self._learnt_at_first.items())
        return ({"requires_grad": dict(sorted(switched.items()))} if switched else {}) | {
            "parts": {name: part.state_dict() for name, part in parts.items()},
            "configured": self._configured,
            "late": [name for name in parts if name not in self._initial_names],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts, saved = _search(self._agent).parts, state["parts"]
        for name in filter(saved.__contains__, parts):
            parts[name].load_state_dict(saved[name])
        for name, parameter in self._agent.named_parameters():  # the run froze or unfroze some
            parameter.requires_grad_(
                state.get("requires_grad", {}).get(name, parameter.requires_grad)
            )
        if lacking := ", ".join(name for name in parts if name not in saved):
            log.warning("This resume is not exact: the checkpoint lacks the agent's %s.", lacking)
        if late := ", ".join(name for name in state.get("late", ()) if name not in parts):
            log.warning("This resume is not exact: the agent's __init__ does not make %s.", late)
        # Loading also brought back the old rates, which must not undo an override.
        for name in self._configured.keys() & state["configured"].keys():
            groups = parts[name].param_groups, state["configured"][name], self._configured[name]
            for group, old, new in zip(*groups, strict=True):
                group |= {key: value for key, value in new.items() if value != old.get(key)}


def _which_learn(agent: nn.Module) -> dict[str, bool]:
    return {name: parameter.requires_grad for name, parameter in agent.named_parameters()}


def name_of(agent: nn.Module, part: Any) -> str | None:
    """The name under which checkpoints hold a part of the agent, if they do."""
    return next((name for name, each in _search(agent).parts.items() if each is part), None)


def check_loss(agent: nn.Module, optimizer: Optimizer, loss: Tensor) -> None:
    """Warn of the parameters that `loss` depends on, and that no optimizer holds."""
    reached, seen, pending = set(), set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            reached.add(id(getattr(node, "variable", None)))
            pending += [parent for parent, _ in node.next_functions]
    held = _optimized_ids([optimizer, *_search(agent).parts.values()])
    _report_untrained(agent, reached - held)


def _check_optimizers(agent: nn.Module, parts: dict[str, Any], parameter_ids: set[int]) -> None:
    """Warn if an optimizer holds a network that the agent has replaced.

    A network without an optimizer is no sign of a mistake by itself: it may be a target network.
    """
    optimized = _optimized_ids(parts.values())
    if optimized - parameter_ids:
        _report_untrained(agent, parameter_ids - optimized)


def _report_untrained(agent: nn.Module, ids: set[int]) -> None:
    reported = _reported.setdefault(agent, set())
    names = [name for name, p in agent.named_parameters() if p.requires_grad and id(p) in ids]
    if not reported.issuperset(names):
        reported.update(names)
        log.warning(
            "No optimizer holds %s, which will not be trained. Make the optimizer after the last "
            "change to its networks, or call requires_grad_(False) on what must stay fixed.",
            list_briefly(names, 4),
        )


def _optimized_ids(parts: Iterable[Any]) -> set[int]:
    groups = [group for part in parts if isinstance(part, Optimizer) for group in part.param_groups]
    return {id(p) for group in groups for p in group["params"] if isinstance(p, nn.Parameter)}


class _Found(NamedTuple):
    parts: dict[str, Any]  # each under its shortest path
    parameter_ids: set[int]


def _search(agent: nn.Module) -> _Found:
    """Walk all that the agent holds, breadth first, for its parts and its parameters."""
    found = _Found({}, set())
    pending = deque[tuple[str, Any]]([("", agent)])
    seen = {id(agent)}
    saved_modules = set(map(id, agent.modules()))  # which another's `state_dict` includes
    while pending:
        prefix, holder = pending.popleft()
        for name, value in _members(holder):
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, nn.Parameter):
                found.parameter_ids.add(id(value))
            if _is_stateful(value, may_delegate=not prefix) and id(value) not in saved_modules:
                found.parts[f"{prefix}{name}"] = value
                if not isinstance(value, nn.Module):
                    continue
                saved_modules.update(map(id, value.modules()))
            pending.append((f"{prefix}{name}.", value))
    return found


def _is_stateful(value: Any, may_delegate: bool) -> bool:
    """Whether a value has state to save, with `may_delegate` also through `__getattr__`."""
    # A class has the methods and no state, and a dict of settings may answer to any name.
    owner = value if may_delegate and not isinstance(value, type | Mapping) else type(value)
    return has_state_dict(owner)


def _members(holder: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, nn.Module):
        yield from (item for item in vars(holder).items() if item[0] != "_modules")
        yield from holder.named_children()
    elif isinstance(holder, dict):
        yield from holder.items()
    elif isinstance(holder, list | tuple):
        yield from enumerate(holder)
    elif type(holder).__module__.partition(".")[0] not in _PACKAGES_NOT_SEARCHED:
        yield from getattr(holder, "__dict__", {}).items()
