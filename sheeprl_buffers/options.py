"""The options that all classes share, and which of them cannot be combined."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from . import checks
from .aliases import PathLike
from .priorities import Prioritized
from .scratch import check_mode
from .tensors import Device

_CONFLICTS = {
    ("device", "memmap"): "rows lie in one place",
    ("sampler", "prioritize_ends"): "each decides how often a row is drawn",
}


@dataclass(frozen=True)
class Options:
    """A buffer's checked settings. `Buffer` describes them."""

    obs_keys: tuple[str, ...]
    memmap: bool
    memmap_dir: PathLike | None
    memmap_mode: str
    sampler: Prioritized | None
    frame_stack: int | None
    device: "Device | None"

    def __post_init__(self) -> None:
        for key in self.obs_keys:
            checks.check_key(key)
        if self.memmap:
            check_mode(self.memmap_mode)
            if self.memmap_dir is None:
                raise ValueError("memmap=True needs a memmap_dir to keep the files in.")
        if not isinstance(self.sampler, Prioritized | None):
            raise ValueError(f"sampler must be Prioritized(...) or None, got {self.sampler!r}.")
        if self.frame_stack is not None:
            checks.check_positive(frame_stack=self.frame_stack)
        self.refuse_conflicts()

    def refuse_conflicts(self, *also: str) -> None:
        """Refuse any pair that cannot work, among the options that are set and those in `also`."""
        chosen = {name for name, value in vars(self).items() if value not in (None, False)}
        for (one, other), reason in _CONFLICTS.items():
            if {one, other} <= chosen.union(also):
                raise ValueError(f"{one} cannot be combined with {other}: {reason}. Drop one.")

    def describe(self) -> dict[str, Any]:
        """Those that a snapshot keeps for `load`, as JSON. Where rows lie is not among them."""
        sampler = self.sampler and {"kind": type(self.sampler).__name__, **asdict(self.sampler)}
        plain = {"obs_keys": self.obs_keys, "frame_stack": self.frame_stack, "sampler": sampler}
        return dict(json.loads(json.dumps(plain, default=lambda number: number.item())))
