"""Shorten long names and long sequences for display."""

from collections.abc import Iterable, Sequence
from itertools import count

from hpo_cli.core.formatting import sanitize_text


def subsample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced `items`, including the first and the last."""
    if len(items) <= max_count:
        return list(items)
    interval_count = max(1, max_count - 1)
    return [items[index * (len(items) - 1) // interval_count] for index in range(max_count)]


def abbreviate_names(names: Iterable[str], width: int) -> list[str]:
    """Abbreviate `names` to `width` characters, or to the least greater width that keeps them distinct.

    At each width, elide the middle of each long name; if two labels collide, elide the common prefix too.
    """
    full_names = [" ".join(sanitize_text(name).split()) for name in names]
    prefix_length = _find_first_difference(full_names)
    for max_length in count(width):
        labels = [_elide_middle(name, max_length) for name in full_names]
        if len(set(labels)) < len(set(full_names)):
            labels = [_elide_prefix(name, prefix_length, max_length) for name in full_names]
        if len(set(labels)) == len(set(full_names)):
            return labels
    raise AssertionError("unreachable: no name is abbreviated once max_length reaches the longest")


def _find_first_difference(names: Sequence[str]) -> int:
    """Return the first index at which the characters of `names` differ, or 0 if there is none."""
    for index, characters in enumerate(zip(*names, strict=False)):
        if len(set(characters)) > 1:
            return index
    return 0


def _elide_middle(name: str, max_length: int) -> str:
    """Shorten `name` to `max_length`, keeping mostly its end, which is the most specific part of a dotted name."""
    if len(name) <= max_length:
        return name
    head_length = max_length // 4
    return f"{name[:head_length]}…{name[head_length + 1 - max_length :]}"


def _elide_prefix(name: str, prefix_length: int, max_length: int) -> str:
    if len(name) <= max_length:
        return name
    return "…" + _elide_middle(name[prefix_length:], max_length - 1)
