"""One operation at one shape, for jaxspec, plain XLA and a peer."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

# Takes the number of the call, which seeds any randomness.
Call = Callable[[int], Any]


class Contest(NamedTuple):
    """Calls on the same inputs. Each compiles when it is first made.

    Attributes:
        calls: "jaxspec", and any of "xla" and "peer".
        check: Raises if the results disagree, and returns figures worth keeping.
        num_bytes: The inputs that the operation is given to read, and its output.
        flops: On matrix instructions, counting an FP8 operation as half.
        wall: Whether to time by the wall clock as well.
    """

    calls: dict[str, Call]
    check: Callable[[], dict[str, float]]
    num_bytes: int
    flops: int = 0
    wall: bool = False


class Entry(NamedTuple):
    """Only `headline` shapes count towards an operation's mean; the rest were not tuned for."""

    operation: str
    shape: str
    build: Callable[[], Contest]
    headline: bool = True


def installed(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))
