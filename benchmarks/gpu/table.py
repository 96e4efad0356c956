"""Markdown tables, a line at a time."""

import textwrap
from collections.abc import Iterable

NOTE_WIDTH = 240


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: object) -> None:
    print("|", " | ".join(str(cell).replace("|", r"\|") for cell in cells), "|")


def join_notes(notes: Iterable[str]) -> str:
    return "; ".join(textwrap.shorten(note, NOTE_WIDTH) for note in dict.fromkeys(notes))
