"""The log from which an environment that declares no state is restored: by playing it again."""

import struct
from dataclasses import dataclass, field
from typing import Any

import xxhash

from framework.envs.restore.attributes import Record
from framework.spaces.observations import Arrays

_STEPS_PER_NODE = 30  # that a start lasts, for each node that it had to read


@dataclass
class ReplayLog:
    """A state from just before a reset, the actions since, and a digest of what they gave.

    Reading a user's attributes takes as long as many steps, so short episodes share one start.

    Attributes:
        start: The layers' state. It is None for a log that starts where the seed alone decides.
        initial_attributes: The attributes before the first reset, as some may have no seed.
        earlier_steps: The steps of the episodes before the open one.
        digest: A hash of every row since the start, or None while there is no episode to replay.
        max_steps: Another start is due after this many steps,
        seconds_left: or when the environment has run for this much longer.
    """

    start: dict[str, Any] | None = None
    initial_attributes: Record | None = None
    actions: bytearray = field(default_factory=bytearray)
    earlier_steps: int = 0
    digest: int | None = None
    max_steps: float = 0
    seconds_left: float = 0

    def amortize(self, seconds: float) -> None:
        """Keep the start until the `seconds` that it took to read are a small part of the work."""
        record: Record | None = self.start and self.start.get("attributes")
        if record:
            self.max_steps, self.seconds_left = _STEPS_PER_NODE * record["cost"], 1 + 50 * seconds

    def is_due_to_restart(self) -> bool:
        return self.earlier_steps >= self.max_steps or self.seconds_left <= 0

    def add_to_digest(
        self, observation: Arrays, reward: float, terminated: bool, truncated: bool
    ) -> None:
        outcome = struct.pack("d??", reward, terminated, truncated)
        digest = xxhash.xxh3_64(outcome, seed=self.digest or 0)
        for array in observation.values():
            digest.update(array.data)
        self.digest = digest.intdigest()
