"""Rows on their way from one buffer to another, directly or through a file."""

from sheeprl_buffers.aliases import Array, Batch, RowTypes
from sheeprl_buffers.core import Core
from sheeprl_buffers.index import Runs
from sheeprl_buffers.storing.steps import check_steps


def runs_to_copy(core: Core) -> Runs:
    """The runs, `closed` only where a copy needs a break: whole episodes need none."""
    index, runs = core.index, core.index.runs()
    whole = index.by_episode & core.ends_episode(runs.last(index.stride))
    return runs._replace(stream=runs.stream % core.n_envs, closed=runs.closed & ~whole)


def rows_to_copy(core: Core, ids: Array) -> Batch:
    """The stored rows, with their `_priorities` if there are any."""
    slots = core.index.slots(ids)
    priorities = {"_priorities": core.priorities.values[slots]} if core.priorities else {}
    return core.storage.read(slots) | priorities


def check_copied(core: Core, rows: Batch, types: RowTypes) -> tuple[Batch, RowTypes]:
    """`check_steps` for `[rows, ...]` of another buffer, whose priorities may be unwanted."""
    keys = [key for key in rows if key != "_priorities" or core.priorities]
    return check_steps(core, {key: rows[key][:, None] for key in keys}, 1, types)
