"""One environment as an endless stream of rows, which can be saved and resumed.

Layers (the environment and its wrappers) that have `state_dict` and `load_state_dict` are loaded.
If any layer has neither, the latest episodes are replayed from the state before a reset, and a
digest of all that the environment returned shows whether they came out the same. Unless all layers
are Gymnasium's or ours, their attributes are then put back and compared.
"""

import math
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from framework.config.schema import EnvConfig
from framework.envs.attributes import Record
from framework.envs.layers import Layers
from framework.envs.make import make_env
from framework.envs.protocol import Restored as Restored
from framework.envs.wrappers import LIFE_LOST, as_number
from framework.spaces import Spaces
from framework.spaces.observations import Arrays
from framework.state.randomness import PrivateGlobals

_STEPS_PER_NODE = 30
_ADVICE = "Giving them state_dict and load_state_dict avoids this"


class Step(NamedTuple):
    observation: Arrays
    reward: float
    is_first: bool
    terminated: bool
    truncated: bool
    metrics: dict[str, float]  # of the episode that this step ends, if it does


@dataclass
class _Replay:
    """All that plays the latest episodes again.

    Reading a user's attributes takes as long as many steps, so short episodes share one `start`.
    """

    start: dict[str, Any] | None = None  # None in the first episode, which the seed decides
    made: Record | None = None  # the attributes before the first reset, as some may have no seed
    actions: bytearray = field(default_factory=bytearray)
    earlier_steps: int = 0  # of the episodes before the open one
    digest: int | None = None  # None while there is no episode to replay
    # A new start is due after this many steps, or this much of the environment's time.
    steps: float = 0
    seconds_left: float = 0

    def allow_for(self, seconds: float) -> None:
        """Make the start last until the `seconds` that it took are a small part of the work."""
        record: Record | None = self.start and self.start.get("attributes")
        if record:
            self.steps, self.seconds_left = _STEPS_PER_NODE * record["cost"], 1 + 50 * seconds

    def is_long(self) -> bool:
        return self.earlier_steps >= self.steps or self.seconds_left <= 0


class Stream:
    """Resets on the step after an episode's end, so that each step yields exactly one row."""

    def __init__(self, config: EnvConfig, seed: int, replay_limit: int) -> None:
        self._config, self._first_seed = config, seed
        self._info_keys, self._replay_limit = config.info_keys, replay_limit
        self._build()
        self.spaces = Spaces(self.env.observation_space, self.env.action_space, config)

    def _build(self) -> None:
        with (private := PrivateGlobals(self._first_seed)):
            self.env = make_env(self._config)
        self._layers = Layers(self.env, private, self._first_seed)
        self._env_step, self._env_reset = map(self._with_globals, (self.env.step, self.env.reset))
        self._attributes = self._layers.attributes
        self._seed: int | None = self._first_seed  # for the next reset
        self._ended = True
        self._length = 0
        self._next_life: Arrays | None = None  # opens the next episode, while the game goes on
        self._replay = _Replay()

    def step(self, action: NDArray[np.float32]) -> Step:
        """Take `action`, or ignore it and reset if the last row ended an episode."""
        if self._ended:
            return self._reset()
        if self._next_life is not None:
            observation, self._next_life = self._next_life, None
            return Step(observation, 0.0, True, False, False, {})
        decoded = self.spaces.actions.decode(action)
        raw, reward, terminated, truncated, info = self._env_step(decoded)
        reward, self._ended = as_number(reward, "reward"), bool(terminated or truncated)
        self._length += 1
        metrics = self._episode_metrics(info) if self._ended else {}
        observation = self.spaces.preprocess(raw)
        if info.get(LIFE_LOST) and not self._ended:
            terminated, self._next_life = True, observation
        step = Step(observation, reward, False, bool(terminated), bool(truncated), metrics)
        if not self._layers.complete and self._length <= self._replay_limit:
            replay = self._replay
            replay.actions += action.tobytes()
            replay.digest = _digest(step, replay.digest or 0)
        return step

    def state_dict(self) -> dict[str, Any]:
        if self._seed is not None:  # not yet reset, so there is nothing to save
            return {}
        replay = self._replay
        actions = np.frombuffer(bytes(replay.actions), np.float32)
        n_steps = replay.earlier_steps + self._length
        can_replay = (
            replay.digest is not None and len(actions) >= n_steps * self.spaces.actions.size
        )
        return {
            "method": "state_dict" if self._layers.complete else "replay" if can_replay else "none",
            "now": self._layers.capture(),
            "ended": self._ended,
            "length": self._length,
            "next_life": self._next_life,
            "start": replay.start,
            "made": replay.made,
            "earlier_steps": replay.earlier_steps,
            "actions": actions,
            "digest": replay.digest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> Restored:
        """For a new stream with the same seed."""
        if not state:
            return Restored(True, "to their start")
        if self._layers.complete or state["digest"] is None:
            self._reset()  # much of an environment exists only after a reset
            differing = self._layers.load(state["now"])
            self._ended, self._length = state["ended"], state["length"]
            self._next_life, self._replay = state.get("next_life"), _Replay()
            # An episode that an earlier resume has cut was reported then.
            return _compared(differing if self._layers.complete else [], "from their state_dict")
        failure, unexplained = self._play_again(state)
        differing = self._layers.load(state["now"])
        self._next_life = None if failure else state.get("next_life")
        if failure is None:
            return _compared(unexplained + differing, "by replaying their open episodes")
        self._ended, self._replay = True, _Replay()
        return Restored(False, f"{failure}. {_ADVICE}")

    def close(self) -> None:
        self.env.close()

    def _with_globals(self, method: Any) -> Any:
        """A user's code runs with global generators of its own, and its time is counted."""
        if not (private := self._layers.globals):
            return method

        def call(*arguments: Any, **options: Any) -> Any:
            began = time.perf_counter()
            with private:
                result = method(*arguments, **options)
            self._replay.seconds_left -= time.perf_counter() - began
            return result

        return call

    def _reset(self) -> Step:
        is_first = self._seed is not None
        if not self._layers.complete:
            self._prepare_replay()
        raw, _ = self._env_reset(seed=self._seed)
        self._seed, self._ended, self._length = None, False, 0
        if is_first and self._attributes:
            self._attributes.note_first_reset()
        step = Step(self.spaces.preprocess(raw), 0.0, True, False, False, {})
        self._replay.digest = _digest(step, self._replay.digest or 0)
        return step

    def _prepare_replay(self) -> None:
        """Before a reset, choose whether a replay would start here, or still where it did."""
        replay = self._replay
        replay.earlier_steps += self._length
        if self._seed is not None:  # a `state_dict` may have nothing to read yet
            replay.made = self._attributes.record() if self._attributes else None
        elif replay.is_long() or self._length > self._replay_limit:
            began = time.perf_counter()
            self._replay = _Replay(self._layers.capture())
            self._replay.allow_for(time.perf_counter() - began)

    def _play_again(self, state: dict[str, Any]) -> tuple[str | None, list[str]]:
        """Returns what went wrong, if anything, and the attributes that came out otherwise."""
        actions = state["actions"].reshape(-1, self.spaces.actions.size)
        if len(actions) < state.get("earlier_steps", 0) + state["length"]:
            self._reset()
            return "an episode was longer than checkpoint.replay_limit", []
        start = state["start"]
        if self._attributes and "attributes" in state["now"]:
            with suppress(Exception):
                if self._repeats(state, start, actions):
                    return None, self._attributes.unexplained(state["now"]["attributes"])
            # They may describe a simulator, such as the level that it has loaded, and mislead it.
            self.close()
            self._build()
            state = state | {"made": None}
            start = start and {key: value for key, value in start.items() if key != "attributes"}
        if self._repeats(state, start, actions):
            return None, []
        return "the same random state and actions gave another episode", []

    def _repeats(self, state: dict[str, Any], start: dict[str, Any] | None, actions: Any) -> bool:
        if self._attributes and state.get("made"):
            self._attributes.put_back(state["made"])
        self._reset()
        if start is not None:
            self._layers.rewind(start)
            self._replay = _Replay(start, steps=math.inf, seconds_left=math.inf)
            self._reset()
        limit, self._replay_limit = self._replay_limit, len(actions)
        try:
            for action in actions:
                if self._ended:
                    self.step(action)  # it resets
                self._next_life = None  # its row takes no action
                self.step(action)
        finally:
            self._replay_limit = limit
        if self._ended and not state["ended"]:
            self._reset()
        self._replay.steps = 0
        return self._replay.digest == state["digest"]

    def _episode_metrics(self, info: dict[str, Any]) -> dict[str, float]:
        score = self.env.get_wrapper_attr("episode_score")
        metrics = {"episode/return": score, "episode/length": float(self._length)}
        for key in self._info_keys:
            if key in info and math.isfinite(value := as_number(info[key], f"info['{key}']")):
                metrics[f"info/{key}"] = value
        return metrics


def without_episode(state: dict[str, Any]) -> dict[str, Any]:
    """A stream's state that keeps what its layers hold, and goes on with a reset."""
    return state | {"method": "none", "digest": None, "ended": True, "next_life": None}


def _compared(differing: list[str], method: str) -> Restored:
    if not (names := list(dict.fromkeys(differing))):
        return Restored(True, method)
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return Restored(
        False,
        f"{listed} may differ from the run that was stopped. Save such state in a state_dict, or "
        "name an attribute that does not matter in its class's not_saved",
        episode_continues=True,
    )


def _digest(step: Step, so_far: int) -> int:
    ends = struct.pack("d??", step.reward, step.terminated, step.truncated)
    digest = xxhash.xxh3_64(ends, seed=so_far)
    for array in step.observation.values():
        digest.update(array.data)
    return digest.intdigest()
