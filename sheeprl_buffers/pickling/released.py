"""Reading the first release's pickles, which name its modules and hold its private attributes.

Importing this makes those modules' names importable, with stand-ins for their private classes.
"""

import sys
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from sheeprl_buffers import system
from sheeprl_buffers.aliases import Array, Batch
from sheeprl_buffers.index import joined_ranges
from sheeprl_buffers.interop.tensors import get_tensor
from sheeprl_buffers.sampling import Prioritized, WithoutReplacement


class _Attributes:
    """Receives the attributes of an object whose class is gone."""


_MODULES: dict[str, dict[str, object]] = {
    "draws": {
        "WithoutReplacement": WithoutReplacement,
        "Epoch": _Attributes,
        "OnlineQueue": _Attributes,
    },
    "end_count": {"EndCount": _Attributes},
    "episode_index": {"EpisodeIndex": _Attributes, "_Table": _Attributes},
    "meta": {"MetaTable": _Attributes},
    "priorities": {"Prioritized": Prioritized, "Priorities": _Attributes},
    "ring_index": {"RingIndex": _Attributes, "RandomIndex": _Attributes},
    "sum_tree": {"SumTree": _Attributes},
    "tensors": {"get_tensor": get_tensor},
}
for _name, _members in _MODULES.items():
    _module = sys.modules[f"sheeprl_buffers.{_name}"] = ModuleType(f"sheeprl_buffers.{_name}")
    vars(_module).update(_members)
vars(system)["Prefetcher"] = _Attributes  # that module is still there

_NO_ROWS = (
    "This buffer opens empty: its pickle holds no rows. The first release left them out when a "
    "subclass's __getstate__ returned its __dict__. New pickles of that class hold them."
)
_SAME_OPTIONS = (
    *("obs_keys", "fields", "default_dtype", "meta_fields", "validation", "frame_stack"),
    *("sampler", "memmap_mode", "compression"),
)


def upgrade_released(attributes: dict[str, Any], file_per_env: bool) -> dict[str, Any]:
    """The buffer's attributes as version 2 has them: a subclass's own, and `_buffer_core`."""
    old = dict(attributes)
    for unused in ("_ledger", "_ends", "_history", "_validating"):
        old.pop(unused, None)
    chosen, folder, index = old.pop("_chosen"), old.pop("_rows_dir"), old.pop("_index")
    options = {name: old.pop(f"_{name}") for name in _SAME_OPTIONS} | {
        "memmap": "memmap" in chosen,
        "memmap_dir": folder if "memmap" in chosen else None,
        "hdf5_dir": folder if "hdf5_dir" in chosen else None,
        "device": old.pop("_rows_device"),
        "shared": "shared" in chosen,
        "file_per_env": file_per_env,
    }
    layout = {
        "kind": "ring",
        "size": index.size,
        "n_envs": index.n_envs,
        "eviction": index.eviction,
    }
    if by_episode := hasattr(index, "minimum"):
        layout |= {"kind": "episodes", "minimum": index.minimum}
    options["prioritize_ends"] = old.pop("_prioritize_ends") if by_episode else False
    storage, priorities, epoch = old.pop("_storage"), old.pop("_priorities"), old.pop("_epoch")
    core = {
        "version": 2,
        "options": options,
        "layout": layout,
        "generator": old.pop("_rng").bit_generator.state,
        "online": old.pop("_queue").cursors,
        "meta": old.pop("_meta")._values,
    }
    if not isinstance(storage, tuple):  # a subclass's `__getstate__` returned its `__dict__`
        if storage.types:
            warnings.warn(_NO_ROWS, stacklevel=2)
        return old | {"_buffer_core": core | {"types": storage.types, "rows": None}}
    sampler = {"epoch": epoch.pending} if epoch else {}
    if priorities:
        sampler = dict(zip(("priorities", "highest", "samples"), priorities, strict=True))
    tables = _episode_tables(index) if by_episode else _ring_tables(index)
    core |= {"index": tables, "sampler": sampler, "types": storage[0], "rows": storage[1]}
    return old | {"_buffer_core": core}


def _ring_tables(index: Any) -> Batch:
    heads, (envs, positions) = index.clock + index._lead, np.divmod(index._breaks[:-1], index._band)
    tables = {
        "heads": heads,
        "floors": index.floors,
        "breaks": positions * index.n_envs + envs,
        "tangled": np.array([vars(index).get("tangled", False)], np.int64),
    }
    if index.eviction == "random":
        counts = np.minimum(heads - index.floors, index.size)
        slots = joined_ranges(counts) * index.n_envs + np.repeat(np.arange(index.n_envs), counts)
        tables["held"] = index._held[slots]
    return tables


def _episode_tables(index: Any) -> Batch:
    episodes, finished = _columns(index._known), _columns(index._finished)[0, index._oldest :]
    entries = np.append(episodes[0].searchsorted(finished, "right") - 1, index._open)
    first, stream, number, slot, length = episodes[:, entries]
    placed = {"slots": slot[: len(finished)]} if index.eviction == "random" else {}
    return placed | {
        "names": np.append(number, index._next_name),
        "serials": first // index.size,
        "streams": stream[: len(finished)],
        "lengths": length,
        "skipping": index._skipping.astype(np.int64),
        "counters": np.array([index._written, index._next_first // index.size, index.lane]),
    }


def _columns(table: Any) -> Array:
    columns: Array = table._memory[:, : table._count]
    return columns
