"""The state of an agent's optimizers and other attributes that have any, and what they train."""

import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

log = logging.getLogger(__name__)

_HOLD_NO_PARTS = {*sys.stdlib_module_names, "torch", "numpy", "gymnasium", "framework"} - {"types"}
_reported = WeakKeyDictionary[nn.Module, set[str]]()  # each agent's untrained parameters


class Trainables:
    """Make it right after the agent, while the optimizers still have their configured values."""

    def __init__(self, agent: nn.Module) -> None:
        self._agent, self._names = agent, set(_find(agent))
        self._configured = {
            name: part.state_dict()["param_groups"]
            for name, part in _find(agent).items()
            if isinstance(part, Optimizer)
        }
        _check_optimizers(agent)

    def state_dict(self) -> dict[str, Any]:
        _check_optimizers(self._agent)  # an update may have replaced a network
        parts = {name: part.state_dict() for name, part in _find(self._agent).items()}
        late = [name for name in parts if name not in self._names]
        return {"parts": parts, "configured": self._configured, "late": late}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts, saved = _find(self._agent), state["parts"]
        for name in filter(saved.__contains__, parts):
            parts[name].load_state_dict(saved[name])
        if lacking := ", ".join(name for name in parts if name not in saved):
            log.warning("This resume is not exact: the checkpoint lacks the agent's %s.", lacking)
        if late := ", ".join(name for name in state.get("late", ()) if name not in parts):
            log.warning("This resume is not exact: the agent's __init__ does not make %s.", late)
        # Loading also brought back the old rates, which must not undo an override.
        for name in self._configured.keys() & state["configured"].keys():
            groups = parts[name].param_groups, state["configured"][name], self._configured[name]
            for group, old, new in zip(*groups, strict=True):
                group |= {key: value for key, value in new.items() if value != old.get(key)}


def check_loss(agent: nn.Module, optimizer: Optimizer, loss: Tensor) -> None:
    """Warn of the parameters that `loss` depends on, and that no optimizer holds."""
    reached, seen, pending = set(), set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            reached.add(id(getattr(node, "variable", None)))
            pending += [parent for parent, _ in node.next_functions]
    held = _held([optimizer, *_find(agent).values()])
    _report_untrained(agent, reached - held)


def _check_optimizers(agent: nn.Module) -> None:
    """A target network has no optimizer either, so warn only if one holds a lost network."""
    owned = {id(value) for _, value, _ in _walk(agent) if isinstance(value, nn.Parameter)}
    held = _held(_find(agent).values())
    if held - owned:
        _report_untrained(agent, owned - held)


def _report_untrained(agent: nn.Module, ids: set[int]) -> None:
    reported = _reported.setdefault(agent, set())
    names = [name for name, p in agent.named_parameters() if p.requires_grad and id(p) in ids]
    if not reported.issuperset(names):
        reported.update(names)
        log.warning(
            "No optimizer holds %s, which will not be trained. Make the optimizer after the last "
            "change to its networks, or call requires_grad_(False) on what must stay fixed.",
            ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else ""),
        )


def _held(parts: Iterable[Any]) -> set[int]:
    groups = [group for part in parts if isinstance(part, Optimizer) for group in part.param_groups]
    return {id(p) for group in groups for p in group["params"] if isinstance(p, nn.Parameter)}


def _find(agent: nn.Module) -> dict[str, Any]:
    """What has a `state_dict` and is not in the agent's own, each under its shortest path."""
    return {path: value for path, value, is_part in _walk(agent) if is_part}


def _walk(agent: nn.Module) -> Iterator[tuple[str, Any, bool]]:
    """All that the agent holds, each with its path, and whether it must be saved apart."""
    pending = deque[tuple[str, Any]]([("", agent)])
    seen, registered = {id(agent)}, {id(module) for module in agent.modules()}
    while pending:
        prefix, holder = pending.popleft()
        for name, value in _members(holder):
            if id(value) in seen:
                continue
            seen.add(id(value))
            is_part = _has_state(value, may_delegate=not prefix) and id(value) not in registered
            yield f"{prefix}{name}", value, is_part
            if is_part:
                if not isinstance(value, nn.Module):
                    continue
                registered.update(map(id, value.modules()))
            pending.append((f"{prefix}{name}.", value))


def _has_state(value: Any, may_delegate: bool) -> bool:
    """A class has the methods and no state, and a dict of settings may answer to any name."""
    owner = value if may_delegate and not isinstance(value, type | Mapping) else type(value)
    return all(hasattr(owner, method) for method in ("state_dict", "load_state_dict"))


def _members(holder: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, nn.Module):
        yield from (item for item in vars(holder).items() if item[0] != "_modules")
        yield from holder.named_children()
    elif isinstance(holder, dict):
        yield from holder.items()
    elif isinstance(holder, list | tuple):
        yield from enumerate(holder)
    elif type(holder).__module__.partition(".")[0] not in _HOLD_NO_PARTS:
        yield from getattr(holder, "__dict__", {}).items()
