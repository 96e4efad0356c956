"""How a buffer pickles: by value, or for the child processes of a shared one, by reference."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

from sheeprl_buffers.core import Core, CoreOwner, locked
from sheeprl_buffers.pickling.released import upgrade_released
from sheeprl_buffers.pickling.state import core_from_state, core_to_state


class Picklable(CoreOwner):
    """The state is a dict of all attributes, a subclass's too, with the core as plain values."""

    _core_class: type[Core]
    _not_pickled: tuple[str, ...] = ()  # the attributes that `_attach` builds around the core
    _file_per_env = False  # whether each environment has mapped files of its own

    @locked
    def __getstate__(self) -> dict[str, Any]:
        return self._attributes() | {"_core": core_to_state(self._core)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_core" not in state:
            state = upgrade_released(state, self._file_per_env)
        vars(self).update(state)
        self._attach(core_from_state(self._core_class, state["_core"]))

    def _attach(self, core: Core) -> None:
        self._core = core
        if core.shared:
            ForkingPickler.register(type(self), _reduce_for_child)

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._not_pickled}


def _reduce_for_child(buffer: Picklable) -> Any:
    if buffer._core.shared:
        return _attached, (type(buffer), buffer._attributes())
    return buffer.__reduce_ex__(4)


def _attached(cls: type[Picklable], attributes: dict[str, Any]) -> Picklable:
    buffer = cls.__new__(cls)
    vars(buffer).update(attributes)
    buffer._attach(buffer._core)
    return buffer
