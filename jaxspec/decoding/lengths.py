"""Drafters whose `num_drafts` is "auto", and the fixed lengths that they stand for."""

import dataclasses
from typing import Any, Literal

from jaxspec.utils import checks

NumDrafts = int | Literal["auto"]

# Each is a program to compile. Speed changes little within a factor of two of the best length.
_LENGTHS = 0, 1, 2, 4, 8
_OUTSIDE_GENERATE = 4


def check_num_drafts(value: Any, name: str = "num_drafts") -> NumDrafts:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'{name} must be an integer or "auto"; got {value!r}')
    return value if isinstance(value, str) else checks.count(name, value, 1)  # type: ignore[return-value]


def is_auto(drafter: Any) -> bool:
    return isinstance(count := getattr(drafter, "num_drafts", None), str) and count == "auto"


def lengths_for(target: Any, drafter: Any) -> tuple[int, ...]:
    """The lengths to choose among, from 0 to the most that both can take."""
    rollbacks = [getattr(each, "max_rollback", None) for each in (target, drafter)]
    limits: list[int] = [limit for limit in rollbacks if limit is not None]
    most = max(min([getattr(drafter, "max_drafts", _LENGTHS[-1]), *limits]), 1)
    return tuple(sorted({min(length, most) for length in _LENGTHS} | {most}))


def with_length(drafter: Any, length: int) -> Any:
    """The state must have the same shapes at every length."""
    return dataclasses.replace(drafter, num_drafts=length)


def fixed(target: Any, drafter: Any) -> Any:
    """For a pure step, which has no clock."""
    if not is_auto(drafter):
        return drafter
    return with_length(drafter, min(_OUTSIDE_GENERATE, lengths_for(target, drafter)[-1]))
