"""The options that all classes share, and which of them cannot be combined."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from numpy.typing import DTypeLike

from . import checks
from .aliases import PathLike, RowType
from .priorities import Prioritized
from .sampling import WithoutReplacement
from .scratch import COPY_ON_WRITE, check_mode
from .system import IS_POSIX
from .tensors import Device

Sampler = Prioritized | WithoutReplacement
RING, EPISODES = "a ring buffer", "EpisodeBuffer"
RANDOM_ROWS = "eviction='random' of rows"

_ONE_PLACE = "rows lie in one place"
_TOO_LARGE = "processes exchange only a few counters, and this needs a table"
_CONFLICTS = {
    ("device", "memmap"): _ONE_PLACE,
    ("device", "hdf5_dir"): _ONE_PLACE,
    ("memmap", "hdf5_dir"): _ONE_PLACE,
    ("shared", "device"): "other processes cannot reach the device's memory",
    ("shared", "memmap_mode='c'"): "each process would see only its own writes",
    ("shared", EPISODES): _TOO_LARGE,
    ("shared", RANDOM_ROWS): _TOO_LARGE,
    ("shared", "WithoutReplacement"): _TOO_LARGE,
    ("hdf5_dir", RING): "HDF5 is too slow for scattered rows",
    ("meta_fields", RING): "it keeps no table of episodes",
    ("validation", RING): "it keeps no table of episodes",
    ("frame_stack", RANDOM_ROWS): "a stack needs neighbouring rows",
    ("sampler", "prioritize_ends"): "each decides how often a row is drawn",
    ("WithoutReplacement", "online"): "each decides which rows are next",
    ("validating", "online"): "the queue would pass over the rows for training",
    ("device", "num_workers"): "other processes cannot reach the device's memory",
    ("hdf5_dir", "num_workers"): "an HDF5 file that is being written serves one process",
}


@dataclass(frozen=True)
class Options:
    """A buffer's checked settings. `Buffer` describes them."""

    family: str  # RING or EPISODES
    obs_keys: tuple[str, ...]
    memmap: bool = False
    memmap_dir: PathLike | None = None
    memmap_mode: str = "r+"
    fields: dict[str, RowType] = field(default_factory=dict)
    meta_fields: dict[str, RowType] = field(default_factory=dict)
    default_dtype: DTypeLike = "float32"
    sampler: Sampler | None = None
    eviction: str = "oldest"
    frame_stack: int | None = None
    validation: float = 0.0
    shared: bool = False
    device: "Device | None" = None
    hdf5_dir: PathLike | None = None
    compression: str | None = None

    def __post_init__(self) -> None:
        for key in self.obs_keys:
            checks.check_key(key)
        checks.check_fraction(validation=self.validation)
        if self.frame_stack is not None:
            checks.check_positive(frame_stack=self.frame_stack)
        if not isinstance(self.sampler, Sampler | None):
            raise ValueError(
                f"sampler must be Prioritized(), WithoutReplacement() or None, not {self.sampler}."
            )
        self.refuse_conflicts()
        if self.memmap:
            check_mode(self.memmap_mode)
            if self.memmap_dir is None:
                raise ValueError("memmap=True needs a memmap_dir to keep the files in.")
        if self.shared and not IS_POSIX:
            raise ValueError("shared=True needs POSIX locks, and this system has none.")
        if self.shared and not self.fields:
            raise ValueError("shared=True needs `fields`: columns must exist before workers do.")
        if self.compression not in ((None, "gzip", "lzf") if self.hdf5_dir else (None,)):
            raise ValueError("compression must be 'gzip' or 'lzf', and needs an hdf5_dir.")

    def refuse_conflicts(self, *also: str) -> None:
        """Refuse any pair that cannot work, among the options that are set and those in `also`."""
        chosen = {name for name, value in vars(self).items() if value not in (None, False, {})}
        chosen |= {self.family, type(self.sampler).__name__, *also}
        if self.device is not None:  # 0 is a device
            chosen.add("device")
        if self.memmap and self.memmap_mode in COPY_ON_WRITE:
            chosen.add("memmap_mode='c'")
        if self.family == RING and self.eviction == "random":
            chosen.add(RANDOM_ROWS)
        for (one, other), reason in _CONFLICTS.items():
            if one in chosen and other in chosen:
                raise ValueError(f"{one} cannot be combined with {other}: {reason}.")

    def check_columns(self, types: Mapping[str, RowType]) -> None:
        """Refuse columns that these options cannot work with."""
        if self.family == EPISODES:
            checks.require_scalars(types, ("terminated", "truncated"), EPISODES)
        if self.frame_stack:
            checks.require_scalars(types, ["is_first"], "frame_stack")
            checks.require(types, self.obs_keys, "frame_stack, which stacks obs_keys,")
        if self.fields and self.fields != types:
            raise ValueError(f"The columns {types} are not the declared fields {self.fields}.")
        if both := types.keys() & self.meta_fields.keys():
            raise ValueError(f"{sorted(both)} cannot be both columns and meta_fields.")

    def describe(self) -> dict[str, Any]:
        """Those that a snapshot keeps for `load`, as JSON. Where rows lie is not among them."""
        plain = {name: getattr(self, name) for name in ("obs_keys", "frame_stack", "validation")}
        if self.sampler:
            plain["sampler"] = {"kind": type(self.sampler).__name__, **asdict(self.sampler)}
        return dict(json.loads(json.dumps(plain, default=lambda number: number.item())))
