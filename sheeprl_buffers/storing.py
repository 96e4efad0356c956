"""The ways to put rows into a buffer."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from . import checks
from .aliases import Array, Batch, RowType
from .neighbours import END_FLAGS
from .parts import in_turn
from .rows import Rows

_FLAGS = ("is_first", *END_FLAGS)


class Storing(Rows, ABC):
    """`store`, `store_episode` and `add_transition` take scalars, lists, arrays and tensors.

    Like `add` they store all or nothing, and take meta fields and `_priorities` beside the columns.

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

    def store(self, /, _envs: Iterable[int] | None = None, **values: Any) -> None:
        """Store one step, or `[steps, ...]`, of the environments `_envs`: by default of all.

        With several environments, a step is `[len(_envs), ...]`. Where there are no columns yet,
        the values are taken as one step, and fix them.
        """
        chosen = None if _envs is None else list(_envs)
        self._add(self._shape(values, self.n_envs if chosen is None else len(chosen)), chosen)

    @in_turn
    def store_episode(
        self, episodes: Sequence[Mapping[str, Any]] = (), /, _env: int = 0, **values: Any
    ) -> None:
        """Store one episode of `[steps, ...]` values, or a list of such dicts, under `_env`.

        Flags that are left out are filled in, and the last row is `truncated` unless it is
        `terminated`. An episode that is open in that environment is closed as truncated first.
        """
        envs, types, checked = checks.as_envs([_env], self.n_envs), self._storage.types, []
        if isinstance(episodes, Mapping) or bool(episodes) == bool(values):
            raise ValueError("store_episode takes a list of dicts, or one episode's keywords.")
        if types:
            checks.require_scalars(types, END_FLAGS, "store_episode, to mark where episodes end,")
        for episode in episodes or [values]:
            steps = _with_flags(self._shape(episode, 1, with_axis=episode), types)
            steps, types = self._check(steps, 1, types, begins=True)
            checked.append(steps)
        self._create(types)
        self._truncate(self._index.newest(envs), envs)
        for steps in checked:
            self._append(steps, envs)
        self._index.warn_of_skipped()

    @in_turn
    def add_transition(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        _envs: Iterable[int] | None = None,
        _priorities: Any = None,
        **meta: Any,
    ) -> None:
        """Store a step of a classic loop in the row format; `obs` is a dict or for `obs_keys[0]`.

        Where `obs` is not the last call's `next_obs`, the open episode is closed as truncated.
        Every argument is `[len(_envs), ...]`. For a single environment, that axis can be left out:
        a first `obs` of `[1, 3]` makes a column of `[3]`, but `[1]` and `[1, height, width]` stay.
        """
        self._require_neighbours("add_transition")
        checks.require(self._meta.types, meta, "add_transition, whose extras are meta fields,")
        envs = checks.as_envs(_envs, self.n_envs)
        before, after = (
            seen if isinstance(seen, Mapping) else {self.obs_keys[0]: seen}
            for seen in (obs, next_obs)
        )
        outcome = {"rewards": reward, "terminated": terminated, "truncated": truncated}
        is_undecided = len(envs) == 1 and not self._storage.types
        with_axis = _with_env_axis(after, action, reward) if is_undecided else ()
        last = self._shape({**after, "actions": action, **outcome, **meta}, len(envs), with_axis)
        if before.keys() != after.keys() or len(last["actions"]) != 1:
            raise ValueError("add_transition takes one step, and obs with the keys of next_obs.")
        if not self._storage.types:  # a first reward of 0 must not make an integer column
            for key, dtype in zip(outcome, (np.float32, bool, bool), strict=True):
                last[key] = last[key].astype(dtype).reshape(1, len(envs), 1)
        _, flag_shape = self._storage.types.get("is_first", (bool, (1,)))
        last["is_first"] = np.zeros((1, len(envs), *flag_shape), bool)
        first = last | self._shape(before, len(envs), with_axis) | {"is_first": ~last["is_first"]}
        first |= {key: np.zeros_like(last[key]) for key in outcome}
        last, types = self._check(last, len(envs), self._storage.types, begins=True)
        first, _ = self._check(first, len(envs), types, begins=True)
        if _priorities is not None:
            _priorities = self._as_priorities(checks.as_array(_priorities).ravel(), envs.shape)
        self._create(types)

        newest = self._index.newest(envs)
        goes_on = newest >= 0
        goes_on[goes_on] = self._shows(newest[goes_on], {k: first[k][0, goes_on] for k in before})
        actions = {"actions": first["actions"][0, goes_on]}
        self._storage.write(self._index.slots(newest[goes_on]), actions)
        goes_on |= self._index.skipping(envs)  # the rest of an episode that is too long
        if not goes_on.all():
            self._truncate(newest[~goes_on], envs[~goes_on])
            self._append({key: rows[:, ~goes_on] for key, rows in first.items()}, envs[~goes_on])
        starts = self._index.newest(envs)
        self._append(last | {"actions": np.zeros_like(last["actions"])}, envs)
        if _priorities is not None:
            self.update_priorities(starts, _priorities)
        self._index.warn_of_skipped()

    @in_turn
    def truncate_episodes(self, envs: Iterable[int] | None = None) -> None:
        """Close the open episode of these environments, by default of all.

        Its newest row gets `truncated` set and zero `actions`. So does the last row of an episode
        that a restore into another layout cut off. Rows that end an episode already are left alone.
        """
        self._require_neighbours("truncate_episodes")
        chosen, runs = checks.as_envs(envs, self._index.n_envs), self._index.runs()
        self._truncate(runs.last(self._index.stride)[np.isin(runs.stream, chosen)], chosen)
        self._index.warn_of_skipped()

    @abstractmethod
    def _append(self, steps: Batch, envs: Array) -> None:
        """Store checked `[steps, len(envs), ...]` arrays."""

    @abstractmethod
    def _cut(self, env: int) -> None:
        """Keep a stream's next row from continuing its newest."""

    @in_turn
    def _add(self, data: Mapping[str, Any] | Rows, envs: Iterable[int] | None) -> None:
        chosen = checks.as_envs(envs, self._index.n_envs)
        if isinstance(data, Rows):
            self._add_buffer(data, chosen)
        else:
            steps, types = self._check(data, len(chosen), self._storage.types)
            self._create(types)
            self._append(steps, chosen)

    def _add_buffer(self, other: Rows, envs: Array) -> None:
        if other.n_envs != len(envs):
            raise ValueError(f"Cannot add a buffer of {other.n_envs} environments to {len(envs)}.")
        with other._turn():
            ids, runs = other._index.live_ids(), other._runs_to_copy()
            rows = other._rows_to_copy(ids) | other._read_meta(ids)
        if not len(ids):
            return
        rows, types = self._check_copied(rows, self._storage.types)
        self._index.inherit_tangle(other._index)
        self._create(types)
        one_each = runs.stream.tolist() == list(range(len(envs))) and not runs.closed.any()
        if one_each and (runs.length == runs.length[0]).all():
            self._append({k: np.hstack(np.split(v, len(envs))) for k, v in rows.items()}, envs)
            return
        for run, span in runs.oldest_first():
            env = envs[runs.stream[run]]
            self._append({key: value[span] for key, value in rows.items()}, np.array([env]))
            if runs.closed[run]:
                self._cut(int(env))

    def _check_copied(
        self, rows: Batch, types: dict[str, RowType]
    ) -> tuple[Batch, dict[str, RowType]]:
        """`_check` for `[rows, ...]` of another buffer, whose priorities this one may not want."""
        keys = [key for key in rows if key != "_priorities" or self._priorities]
        return self._check({key: rows[key][:, None] for key in keys}, 1, types)

    def _shape(
        self, values: Mapping[str, Any], n_envs: int, with_axis: Container[str] = ()
    ) -> Batch:
        """Loose values as `[steps, n_envs, ...]`. New columns `with_axis` have one before a row."""
        types, steps = self._storage.types | self._meta.types, {}
        if checks.is_step(values, types, n_envs):
            return dict(values)
        for key, value in values.items():
            array = checks.as_values(key, value, types.get(key), self._default_dtype)
            if key in types or key == "_priorities":
                shape = types[key][1] if key in types else ()
            else:
                shape = array.shape[(key in with_axis) + (n_envs > 1) :]
            steps[key] = checks.reshape_to_steps(key, array, shape, n_envs)
        once = steps.keys() & {*self._meta.types, "_priorities"}  # one value may serve all steps
        count = max((len(steps[key]) for key in steps.keys() - once), default=0)
        for key in once:
            if len(steps[key]) == 1:
                steps[key] = np.broadcast_to(steps[key], (count, *steps[key].shape[1:]))
        return steps

    def _check(
        self, data: Any, n_envs: int, types: dict[str, RowType], begins: bool = False
    ) -> tuple[Batch, dict[str, RowType]]:
        """Check and convert steps for columns of `types`, or for new ones. `begins` an episode."""
        meta, given = self._meta.types, None
        if not meta and checks.is_step(data, types, n_envs):
            return data, types
        if isinstance(data, Mapping) and "_priorities" in data:
            data = dict(data)
            given = data.pop("_priorities")
        steps = checks.as_steps(data)
        if not types:
            types = checks.row_types({key: steps[key] for key in steps if key not in meta})
            self._check_columns(types)
        needed = types | meta if begins or steps.keys() & meta.keys() else types
        if missing := [key for key in needed if key not in steps]:
            raise KeyError(f"Missing {missing}: this buffer needs {list(needed)} together.")
        leading = len(next(iter(steps.values()))), n_envs
        steps = checks.conform(steps, needed, leading)
        if given is not None:
            steps["_priorities"] = self._as_priorities(given, leading)
        return steps, types

    def _create(self, types: Mapping[str, RowType]) -> None:
        if not self._storage.types:
            self._storage.create(types)

    def _write(self, slots: Array, ids: Array, rows: Batch) -> None:
        """Store new rows, and with them their priorities."""
        self._storage.write(slots, {key: rows[key] for key in self._storage.types})
        if self._priorities:
            self._priorities.put(slots, ids, rows.get("_priorities"))

    def _truncate(self, ids: Array, envs: Array) -> None:
        """Make these rows, but for -1, the last of their episodes, and close those of `envs`."""
        ids, types = ids[ids >= 0], self._storage.types
        if len(ids := ids[~self._ends_episode(ids)]):
            checks.require_scalars(types, ["truncated"], "Closing an episode")
            ending = {"truncated": np.array(1), "actions": np.array(0)}
            self._edit(ids, {key: ending[key] for key in ending if key in types})
        for env in envs.tolist() if self._index.by_episode else ():
            self._cut(env)

    def _shows(self, ids: Array, observations: Batch) -> Array:
        """Whether these rows hold those observations, in an episode that goes on."""
        same = ~self._ends_episode(ids)
        for key, rows in self._storage.read(self._index.slots(ids), observations).items():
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
