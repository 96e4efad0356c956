"""Turning what a user gives into checked `[steps, n_envs, ...]` arrays."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sheeprl_buffers import checks
from sheeprl_buffers.aliases import Array, Batch, RowTypes
from sheeprl_buffers.core import Core
from sheeprl_buffers.errors import MissingColumn
from sheeprl_buffers.sampling import Prioritized


def shape_steps(
    core: Core, values: Mapping[str, Any], n_envs: int, with_axis: Container[str] = ()
) -> Batch:
    """Loose values as `[steps, n_envs, ...]`. New columns `with_axis` have one before a row."""
    types, steps = core.storage.types | core.meta.types, {}
    if checks.is_step(values, types, n_envs):
        return dict(values)
    for key, value in values.items():
        array = checks.as_values(key, value, types.get(key), core.options.default_dtype)
        if key in types or key == "_priorities":
            shape = types[key][1] if key in types else ()
        else:
            shape = array.shape[(key in with_axis) + (n_envs > 1) :]
        steps[key] = checks.reshape_to_steps(key, array, shape, n_envs)
    once = steps.keys() & {*core.meta.types, "_priorities"}  # one value may serve all steps
    count = max((len(steps[key]) for key in steps.keys() - once), default=0)
    for key in once:
        if len(steps[key]) == 1:
            steps[key] = np.broadcast_to(steps[key], (count, *steps[key].shape[1:]))
    return steps


def check_steps(
    core: Core, data: Any, n_envs: int, types: RowTypes, begins: bool = False
) -> tuple[Batch, RowTypes]:
    """Check and convert steps for columns of `types`, or for new ones. `begins` an episode."""
    meta, given = core.meta.types, None
    if not meta and checks.is_step(data, types, n_envs):
        return data, types
    if isinstance(data, Mapping) and "_priorities" in data:
        data = dict(data)
        given = data.pop("_priorities")
    steps = checks.as_steps(data)
    if not types:
        types = checks.row_types({key: steps[key] for key in steps if key not in meta})
        core.check_columns(types)
    needed = types | meta if begins or steps.keys() & meta.keys() else types
    if missing := [key for key in needed if key not in steps]:
        raise MissingColumn(f"Missing {missing}: this buffer needs {list(needed)} together.")
    leading = len(next(iter(steps.values()))), n_envs
    steps = checks.conform(steps, needed, leading)
    if given is not None:
        steps["_priorities"] = check_priorities(core, given, leading)
    return steps, types


def check_priorities(core: Core, priorities: ArrayLike, shape: tuple[int, ...]) -> Array:
    if not isinstance(core.options.sampler, Prioritized):
        raise ValueError("Priorities need a buffer that is built with sampler=Prioritized().")
    return checks.as_priorities(priorities, shape)
