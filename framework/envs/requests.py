"""What a callback asks of an environment, and the log from which a resume asks it again."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import gymnasium as gym

from framework.errors import FrameworkError, suggest

#: A moment of a replay: the steps since it began, and whether the last one ended an episode.
Moment = tuple[int, bool]


class Request(NamedTuple):
    """To call the method `name`, or to get or set the attribute. `args` has the value to set."""

    kind: Literal["call", "get", "set"]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def apply(self, env: Any) -> Any:
        """Put it to the outermost of `env`'s layers that has the name."""
        layer = self._layer_of(env)
        args, kwargs = copy.deepcopy((self.args, self.kwargs))  # the environment may change them
        if self.kind == "set":
            return setattr(layer, self.name, *args)
        found = getattr(layer, self.name)
        return found(*args, **kwargs) if self.kind == "call" else found

    def _layer_of(self, env: Any) -> Any:
        while not hasattr(env, self.name):
            if not isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
                public = [name for name in dir(env) if not name.startswith("_")]
                raise FrameworkError(
                    f"A callback asked for '{self.name}', which neither {type(env).__name__} nor "
                    f"its wrappers have. {suggest(self.name, public)}"
                )
            env = env.env
        return env


@dataclass
class RequestLog:
    """The requests that may have changed one environment.

    Attributes:
        initial: Those from before the first reset, which complete the constructor's work.
        earlier: The last assignment to each attribute, from before the replay's start. Calls are
            not kept, as a second one may do harm, and the recorded attributes have their effect.
        recent: Those since, each with the moment at which a replay must make it again.
    """

    initial: list[Request] = field(default_factory=list)
    earlier: dict[str, Request] = field(default_factory=dict)
    recent: dict[Moment, list[Request]] = field(default_factory=dict)

    def assignments(self) -> Iterable[Request]:
        """The last one to each attribute, up to now."""
        recent = (request for requests in self.recent.values() for request in requests)
        return (self.earlier | {each.name: each for each in recent if each.kind == "set"}).values()

    def restart(self) -> None:
        """From now on, a replay starts here."""
        if self.recent:
            self.earlier, self.recent = {each.name: each for each in self.assignments()}, {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "initial": list(map(tuple, self.initial)),
            "earlier": list(map(tuple, self.earlier.values())),
            "recent": [(at, tuple(each)) for at, some in self.recent.items() for each in some],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.initial = list(map(Request._make, state["initial"]))
        self.earlier = {each.name: each for each in map(Request._make, state["earlier"])}
        for moment, request in state["recent"]:
            self.recent.setdefault(moment, []).append(Request._make(request))
