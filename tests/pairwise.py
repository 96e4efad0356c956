"""Covers a matrix of options pair by pair, in place of its full product."""

from itertools import combinations, product


def pairwise(*options, allowed=lambda *case: True):
    """Few cases, among which each value of an option meets each value of every other.

    `allowed` rules cases out, and with them the pairs that no other case has.
    """
    values = lambda picks: tuple(o[pick] for o, pick in zip(options, picks, strict=True))  # noqa: E731
    everything = product(*(range(len(option)) for option in options))
    pairs_of = {
        picks: set(combinations(enumerate(picks), 2))
        for picks in everything
        if allowed(*values(picks))
    }
    missing, cases = set().union(*pairs_of.values()), []
    while missing:
        best = max(pairs_of, key=lambda picks: len(pairs_of[picks] & missing))
        missing -= pairs_of[best]
        cases.append(values(best))
    return cases
