"""The dict of views that a buffer's `buffer` gives."""

from collections.abc import Callable
from typing import Any, Self

from sheeprl_buffers.aliases import Array
from sheeprl_buffers.memmap import MemmapArray

View = Array | MemmapArray


class Columns(dict[str, View]):
    """A dict whose assignments reach the buffer, instead of being lost with the dict.

    `assign(key, values)` stores the values, and returns a view of them.
    """

    def __init__(self, views: dict[str, View], assign: Callable[[str, View], View]) -> None:
        super().__init__(views)
        self._assign = assign

    def __setitem__(self, key: str, values: View) -> None:
        super().__setitem__(key, self._assign(key, values))

    def update(self, /, *others: Any, **columns: View) -> None:
        for key, values in dict(*others, **columns).items():
            self[key] = values

    def __ior__(self, other: Any) -> Self:  # type: ignore[override, misc]
        self.update(other)
        return self

    def setdefault(self, key: str, values: View, /) -> View:
        if key not in self:
            self[key] = values
        return self[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
