"""Rebuilds a set so that it iterates in the order that it had.

That order follows from the size of the set's hash table, which stays large when the set shrinks,
and from which of two colliding items came first.
"""

import random
import struct
from itertools import count, islice
from typing import Any

_TRIES = 200
_ENTRY_BYTES = 2 * struct.calcsize("P")  # an item and its hash
_LARGEST = 2**24  # a checkpoint that asks for a larger table does not get it
_SMALLEST = 8  # this table lies within the set's own object


def table_size(items: set[Any] | frozenset[Any]) -> int:
    return (items.__sizeof__() - type(items).__basicsize__) // _ENTRY_BYTES or _SMALLEST


def has_shrunk(items: set[Any]) -> bool:
    return table_size(items) > table_size(set(iter(items)))


def refill(target: set[Any], items: list[Any], size: int) -> None:
    """Make `target` hold `items` in a table of `size`, and in their order if a search finds how."""
    shuffler, order = random.Random(0), list(items)
    for _ in range(_TRIES if size <= 512 else 1):
        target.clear()
        target.update(order)
        if table_size(target) < size <= _LARGEST:
            unused = (number for number in count() if number not in target)
            padding = set(islice(unused, max(size // 2 - 1 - len(items), 0)))
            target.update(padding)  # grows the table to just over twice the items
            for item in padding:
                target.discard(item)
        if list(target) == items:
            return
        shuffler.shuffle(order)
