"""Keeps a user's subclass working when it overrides or calls a method by its released name."""

from typing import Any, ClassVar


class RenamedMethods:
    """A base class under which a method's released name and its present one mean the same method.

    Our code calls only the present names, so an override of a released name is given that name too.
    """

    #: The present name of each method, by its released name.
    renamed_methods: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__:
            for names in vars(base).get("renamed_methods", {}).items():
                _alias(cls, *names)


def _alias(cls: type, released: str, present: str) -> None:
    """Binds both names to the first definition of either, which may be in a user's mixin."""
    owner = next(vars(base) for base in cls.__mro__ if {released, present} & vars(base).keys())
    if released not in owner:
        setattr(cls, released, owner[present])
    elif present not in owner:
        setattr(cls, present, owner[released])
