"""How a buffer pickles: by value, or for the child processes of a shared one, by reference."""

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, Self, SupportsIndex

from sheeprl_buffers.core import Core, CoreOwner, locked
from sheeprl_buffers.pickling.released import upgrade_released
from sheeprl_buffers.pickling.state import core_from_state, core_to_state


class Picklable(CoreOwner):
    """The state is a dict of all attributes, a subclass's too, with the core as plain values."""

    _core_class: type[Core]
    _not_pickled: tuple[str, ...] = ()  # the attributes that are built around the core on demand
    _file_per_env = False  # whether each environment has mapped files of its own

    @locked
    def __getstate__(self) -> dict[str, Any]:
        return self._attributes() | {"_core": core_to_state(self._core)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_core" not in state:
            state = upgrade_released(state, self._file_per_env)
        vars(self).update(state)
        core = state["_core"]
        self._attach(core if isinstance(core, Core) else core_from_state(self._core_class, core))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A subclass's `__getstate__` may return its `__dict__`. The core is copied then too."""
        reduced = super().__reduce_ex__(protocol)
        state = reduced[2] if len(reduced) > 2 else None
        if not (isinstance(state, dict) and state.get("_core") is self._core):
            return reduced
        kept = {name: value for name, value in state.items() if name not in self._not_pickled}
        with self._core.lock():
            core = _CoreCopy(self._core_class, core_to_state(self._core))
        return *reduced[:2], kept | {"_core": core}, *reduced[3:]

    def __copy__(self) -> Self:
        """A shallow copy would tie two buffers to one core."""
        own = {id(value): value for value in self._attributes().values()}
        return copy.deepcopy(self, own)

    def _attach(self, core: Core) -> None:
        self._core = core
        if core.shared:
            ForkingPickler.register(type(self), _reduce_for_child)

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._not_pickled}


class _CoreCopy(NamedTuple):
    """Unpickles as a core."""

    cls: type[Core]
    state: dict[str, Any]

    def __reduce__(self) -> Any:
        return core_from_state, (self.cls, self.state)


def _reduce_for_child(buffer: Picklable) -> Any:
    if buffer._core.shared:
        return _attached, (type(buffer), buffer._attributes())
    return buffer.__reduce_ex__(4)


def _attached(cls: type[Picklable], attributes: dict[str, Any]) -> Picklable:
    buffer = cls.__new__(cls)
    vars(buffer).update(attributes)
    buffer._attach(buffer._core)
    return buffer
