"""Episodes and classic transitions, stored as rows with the flags of the row format.

>>> from sheeprl_buffers import ReplayBuffer
>>> buffer = ReplayBuffer(8, obs_keys=["x"])
>>> buffer.add_transition(10, 1, 0.5, 11, False, False)
>>> buffer.add_transition(20, 1, 0.5, 21, True, False)  # 20 is not 11: a new episode
>>> buffer.store_episode(x=[30, 31], actions=[1, 0], rewards=[0, 2.5])
>>> buffer.store(x=40, actions=1, rewards=0, is_first=1, terminated=0, truncated=0)
>>> rows = buffer.get_all_rows()
>>> rows["x"].tolist(), rows["x"][rows["truncated"][:, 0]].tolist()
([10, 11, 20, 21, 30, 31, 40], [11, 31])
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Batch, RowType
from sheeprl_buffers.core import Core
from sheeprl_buffers.storage import END_FLAGS
from sheeprl_buffers.storing.base import Writer
from sheeprl_buffers.storing.steps import check_priorities, check_steps, shape_steps

_FLAGS = ("is_first", *END_FLAGS)


def store_episodes(
    writer: Writer, episodes: Sequence[Mapping[str, Any]], env: int, values: Mapping[str, Any]
) -> None:
    """Store `episodes`, or else the one episode `values`."""
    core = writer.core
    envs, types, checked = checks.as_envs([env], core.n_envs), core.storage.types, []
    if isinstance(episodes, Mapping) or bool(episodes) == bool(values):
        raise ValueError("store_episode takes a list of dicts, or one episode's keywords.")
    if types:
        checks.require_scalars(types, END_FLAGS, "store_episode, to mark where episodes end,")
    for episode in episodes or [values]:
        steps = _with_flags(shape_steps(core, episode, 1, with_axis=episode), types)
        steps, types = check_steps(core, steps, 1, types, begins=True)
        checked.append(steps)
    core.create_columns(types)
    writer.truncate(core.index.newest(envs), envs)
    for steps in checked:
        writer.append(steps, envs)


def store_transition(
    writer: Writer,
    obs: Any,
    action: Any,
    next_obs: Any,
    outcome: Mapping[str, Any],
    meta: Mapping[str, Any],
    env_numbers: Iterable[int] | None,
    priorities: Any,
) -> tuple[Array, Array | None]:
    """`outcome` has `rewards`, `terminated` and `truncated`, in that order.

    Returns the ids at which the transitions start, and the checked priorities for them.
    """
    core = writer.core
    core.require_neighbours("add_transition")
    checks.require(core.meta.types, meta, "add_transition, whose extras are meta fields,")
    envs = checks.as_envs(env_numbers, core.n_envs)
    before, after = (
        seen if isinstance(seen, Mapping) else {core.obs_keys[0]: seen} for seen in (obs, next_obs)
    )
    is_undecided = len(envs) == 1 and not core.storage.types
    with_axis = _with_env_axis(after, action, outcome["rewards"]) if is_undecided else ()
    last = shape_steps(core, {**after, "actions": action, **outcome, **meta}, len(envs), with_axis)
    if before.keys() != after.keys() or len(last["actions"]) != 1:
        raise ValueError("add_transition takes one step, and obs with the keys of next_obs.")
    if not core.storage.types:  # a first reward of 0 must not make an integer column
        for key, dtype in zip(outcome, (np.float32, bool, bool), strict=True):
            last[key] = last[key].astype(dtype).reshape(1, len(envs), 1)
    _, flag_shape = core.storage.types.get("is_first", (bool, (1,)))
    last["is_first"] = np.zeros((1, len(envs), *flag_shape), bool)
    first = last | shape_steps(core, before, len(envs), with_axis) | {"is_first": ~last["is_first"]}
    first |= {key: np.zeros_like(last[key]) for key in outcome}
    last, types = check_steps(core, last, len(envs), core.storage.types, begins=True)
    first, _ = check_steps(core, first, len(envs), types, begins=True)
    if priorities is not None:
        priorities = check_priorities(core, checks.as_array(priorities).ravel(), envs.shape)
    core.create_columns(types)

    newest = core.index.newest(envs)
    goes_on = newest >= 0
    goes_on[goes_on] = _shows(core, newest[goes_on], {k: first[k][0, goes_on] for k in before})
    actions = {"actions": first["actions"][0, goes_on]}
    core.storage.write(core.index.slots(newest[goes_on]), actions)
    goes_on |= core.index.skipping(envs)  # the rest of an episode that is too long
    if not goes_on.all():
        writer.truncate(newest[~goes_on], envs[~goes_on])
        writer.append({key: rows[:, ~goes_on] for key, rows in first.items()}, envs[~goes_on])
    starts = core.index.newest(envs)
    writer.append(last | {"actions": np.zeros_like(last["actions"])}, envs)
    return starts, priorities


def _shows(core: Core, ids: Array, observations: Batch) -> Array:
    """Whether these rows hold those observations, in an episode that goes on."""
    same = ~core.ends_episode(ids)
    for key, rows in core.storage.read(core.index.slots(ids), observations).items():
        equal = (rows == observations[key]) | (np.isnan(rows) & np.isnan(observations[key]))
        same &= equal.all(axis=tuple(range(1, rows.ndim)))
    return same


def _with_env_axis(observations: Mapping[str, Any], action: Any, reward: Any) -> set[str]:
    """The columns whose value in a single environment's step plainly has that axis."""
    values = {**observations, "actions": action, "rewards": reward}
    shapes = {key: checks.as_values(key, value, None, float).shape for key, value in values.items()}
    ranks = {key: len(shape) for key, shape in shapes.items() if shape[:1] == (1,)}
    plain = {key for key, rank in ranks.items() if rank not in (1, 3)}  # no vector, nor an image
    if observations.keys() - ranks.keys() or plain.isdisjoint(observations):
        return set()
    return {key for key, rank in ranks.items() if rank != 3} if "rewards" in ranks else plain


def _with_flags(steps: Batch, types: Mapping[str, RowType]) -> Batch:
    """One episode's `[steps, 1, ...]` arrays, with the flags that make it one."""
    count = max(map(len, steps.values()), default=0)
    given = {key: steps[key].ravel() != 0 for key in _FLAGS if key in steps}
    flags = {key: given.get(key, np.zeros(count, bool)) for key in _FLAGS}
    if not count or any(len(flag) != count for flag in flags.values()):
        raise ValueError(f"An episode needs a step or more, with {_FLAGS} for each step or none.")
    if (flags["terminated"] | flags["truncated"])[:-1].any() or flags["is_first"][1:].any():
        raise ValueError("An episode begins or ends inside these steps. Give a list of episodes.")
    flags["is_first"][0] = True
    flags["truncated"][-1] |= not flags["terminated"][-1]
    for key, flag in flags.items():
        if key in types or key in steps or not types:
            steps[key] = flag.reshape(count, 1, *types.get(key, (bool, (1,)))[1])
    return steps
