"""Which chip a device is, and its limits."""

import contextlib
import contextvars
import re
from collections.abc import Iterator
from typing import Any

import jax

# Marketing names are the last resort. The first pattern that matches holds.
_ARCHITECTURE_OF_NAME = {
    r"\bMI(100|2\d\d)": "gfx90a",
    r"\bMI3[0-2]\d": "gfx942",
    r"\bMI35\d": "gfx950",
    r"\bMI4\d\d": "gfx1250",
    r"\bRadeon (RX 9\d{3}|AI PRO R9\d{3})": "gfx1201",
    r"\bRadeon (RX [67]\d{3}|PRO [VW](\d{3}|[67]\d{3})\b)": "gfx1100",
    r"\bNVIDIA (L4|L40S?|G?[HB][1-3]00)\b": "sm_89",
}

# The most that one program (thread block or workgroup) may ask for.
_SHARED_MEMORY_KIB = {
    "sm_70": 96,
    "sm_72": 96,
    "sm_80": 163,
    "sm_86": 99,
    "sm_87": 163,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_103": 227,
    "sm_110": 227,
    "sm_120": 99,
    "sm_121": 99,
    "gfx950": 160,
}

_assumed: contextvars.ContextVar[str | None] = contextvars.ContextVar("chip", default=None)


@contextlib.contextmanager
def assume(architecture: str) -> Iterator[None]:
    """Traces operations as they would be traced for another chip, in order to compile them."""
    token = _assumed.set(architecture)
    try:
        yield
    finally:
        _assumed.reset(token)


def default_device() -> Any:
    device = jax.config.jax_default_device
    return _assumed.get() or (jax.devices(device)[0] if isinstance(device, str | None) else device)


def name_of(device: Any) -> str:
    return device if isinstance(device, str) else device.device_kind


def architecture_of(device: Any) -> str | None:
    """A GPU's architecture, such as "sm_90" or "gfx942"; None if it cannot be told."""
    capability, name = str(getattr(device, "compute_capability", "")), name_of(device)
    for text in (capability, name):
        if amd := re.search(r"gfx[0-9a-f]{3,4}", text):
            return amd[0]
        if nvidia := re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)[a-z]?", text):
            return f"sm_{nvidia[1]}{nvidia[2]}"
    known = _ARCHITECTURE_OF_NAME.items()
    return next((found for pattern, found in known if re.search(pattern, name, re.I)), None)


def is_hopper() -> bool:
    return architecture_of(default_device()) == "sm_90"


def is_before_ampere(architecture: str | None) -> bool:
    """For those chips Triton uses no matrix instructions."""
    return architecture in ("sm_70", "sm_72", "sm_75")


def has_paired_fma() -> bool:
    """Whether the default device is NVIDIA's, from Ampere on."""
    architecture = architecture_of(default_device()) or ""
    return architecture.startswith("sm_") and not is_before_ampere(architecture)


def shared_memory_limit(architecture: str | None) -> int:
    """Bytes of shared memory for one program. sm_75, most AMD chips and unknown ones get 64 KiB."""
    return 1024 * _SHARED_MEMORY_KIB.get(architecture or "", 64)


def warp_size(architecture: str) -> int:
    """Threads in a warp, as Triton builds for the chip: 64 on AMD's gfx9, and otherwise 32."""
    return 64 if architecture.startswith("gfx9") else 32


def bytes_of(arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def free_bytes(device: Any) -> int | None:
    """What JAX may still allocate on an accelerator; None for a CPU."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None
