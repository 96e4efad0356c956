"""Meta fields: values that are kept once for each episode."""

import numpy as np

from sheeprl_buffers.aliases import Array, Batch, RowType

_NUMBERS, _PREFIX = "episode names", "meta "  # of their arrays in a snapshot


class MetaTable:
    """Values by the episode's number, which stays the same when its rows move or get new ids."""

    def __init__(self, types: dict[str, RowType]) -> None:
        self.types = types
        self.by_episode: dict[int, Batch] = {}

    def __len__(self) -> int:
        return len(self.by_episode)

    def write(self, numbers: Array, values: Batch) -> None:
        for place, number in enumerate(numbers.tolist()):
            self.by_episode[number] = {key: np.array(values[key][place]) for key in self.types}

    def read(self, numbers: Array) -> Batch:
        """`[len(numbers), ...]` arrays, with zeros for an episode that came without values."""
        batch = {
            key: np.zeros((len(numbers), *shape), dtype)
            for key, (dtype, shape) in self.types.items()
        }
        for place, number in enumerate(numbers.tolist()):
            for key, value in self.by_episode.get(number, {}).items():
                batch[key][place] = value
        return batch

    def merge(self, other: "MetaTable", shift: int = 0) -> None:
        """Take the other's values, under episode numbers that are `shift` higher."""
        self.by_episode |= {number + shift: values for number, values in other.by_episode.items()}

    def keep_only(self, numbers: Array) -> None:
        kept = self.by_episode.keys() & numbers.tolist()
        self.by_episode = {number: self.by_episode[number] for number in kept}

    def to_arrays(self, numbers: Array) -> Batch:
        return {_NUMBERS: numbers} | {
            _PREFIX + key: rows for key, rows in self.read(numbers).items()
        }

    @classmethod
    def from_arrays(cls, arrays: Batch) -> "MetaTable":
        values = {k.removeprefix(_PREFIX): a for k, a in arrays.items() if k.startswith(_PREFIX)}
        table = cls({key: (rows.dtype, rows.shape[1:]) for key, rows in values.items()})
        if values:
            table.write(arrays[_NUMBERS], values)
        return table
