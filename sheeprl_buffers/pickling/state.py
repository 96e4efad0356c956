"""A core as plain values. They name no class of the library, so its code is free to move."""

import copy
from typing import Any

import numpy as np

from sheeprl_buffers.core import Core
from sheeprl_buffers.errors import NewerFormatError
from sheeprl_buffers.index import empty_index
from sheeprl_buffers.options import Options

VERSION = 2  # the first release's pickles count as 1


def core_to_state(core: Core) -> dict[str, Any]:
    """A copy that shares nothing with the core, so not even `copy.copy` ties two buffers."""
    index, storage = core.index, core.storage
    storage.check_open()
    return {
        "version": VERSION,
        "options": core.options.to_dict(),
        "layout": index.layout,
        "index": copy.deepcopy(index.state()),
        "generator": core.rng.bit_generator.state,
        "online": core.queue.cursors.copy(),
        "sampler": core.sampler.state(index),
        "meta": copy.deepcopy(core.meta.by_episode),
        "types": dict(storage.types),
        "rows": storage.read(index.occupied_slots()),
    }


def core_from_state(cls: type[Core], state: dict[str, Any]) -> Core:
    """The reverse. Rows that were in files go into a temporary folder of the copy's own."""
    if state["version"] > VERSION:
        raise NewerFormatError(
            f"This buffer was pickled in version {state['version']} of the format, and this "
            f"release reads up to {VERSION}. Upgrade sheeprl_buffers."
        )
    index = empty_index(**state["layout"])
    if has_rows := state["rows"] is not None:  # some of the first release's pickles have none
        index.load_state(state["index"])
    core = cls(index, Options.from_dict(index, state["options"]), 0, None, state["types"])
    core.rng.bit_generator.state = state["generator"]
    if has_rows:
        core.storage.fill(index.occupied_slots(), state["rows"])
        core.queue.cursors, core.meta.by_episode = np.array(state["online"]), state["meta"]
        core.sampler.load_state(index, state["sampler"])
    core.commit()
    return core
