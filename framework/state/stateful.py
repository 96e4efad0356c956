"""What the code that saves agents and the code that saves environments both need."""

from collections.abc import Sequence


def has_state_dict(value: object) -> bool:
    """Whether an object or class has both `state_dict` and `load_state_dict`."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def list_briefly(names: Sequence[str], limit: int) -> str:
    """Join the first names for a message, and count the rest: "a, b and 3 more"."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
