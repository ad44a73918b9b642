"""Which device has which FP8 format. Nothing else in jaxspec knows."""

import re
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxspec.utils import checks
from jaxspec.utils.devices import architecture_of, default_device, name_of

FN, FNUZ = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e4m3fnuz)

# fnuz reaches 240, but stopping at half of 448 gives both formats the same bytes.
_BOUNDS = {FN: 448.0, FNUZ: 224.0}


class Format(NamedTuple):
    """An E4M3 format.

    Attributes:
        dtype: `float8_e4m3fn` or `float8_e4m3fnuz`.
        max: The largest code that `quantize` writes.
        native: Whether the device has matrix instructions for it.
    """

    dtype: np.dtype
    max: float
    native: bool


def resolve(device: Any = None, *, dtype: DTypeLike | None = None) -> Format:
    """The FP8 format for a device: fnuz on the MI300 series, and fn everywhere else.

    Args:
        device: Anything with a `device_kind` and perhaps a `compute_capability`, or a name such
            as "gfx942" or "sm_90". JAX's default device by default.
        dtype: Overrides the device's format.

    Raises:
        ValueError: For an AMD device that cannot be identified, unless `dtype` is given.

    Examples:
        >>> resolve("gfx942")
        Format(dtype=dtype(float8_e4m3fnuz), max=224.0, native=True)
    """
    device = default_device() if device is None else device
    name, architecture = name_of(device), architecture_of(device)
    is_amd = re.search(r"AMD|Radeon|Instinct|\bMI\d", name) or "rocm" in str(device).lower()
    if is_amd and architecture is None and dtype is None:
        raise ValueError(
            f"cannot tell which FP8 format the AMD device {name!r} has; pass "
            "fp8.resolve(dtype=...), with float8_e4m3fnuz for gfx942 and float8_e4m3fn otherwise"
        )
    native = _native_dtype(architecture or name)
    taken = check_dtype("dtype", dtype) if dtype is not None else FN if native is None else native
    return Format(taken, _BOUNDS[taken], native is not None and native == taken)


def chosen(fp8: bool | DTypeLike) -> np.dtype:
    """The format that a model's `fp8=` option names, or else the device's."""
    return resolve(dtype=None if isinstance(fp8, bool) else fp8).dtype


def check_choice(fp8: bool | DTypeLike) -> None:
    """Checks a model's `fp8=` option, without asking the device."""
    if not isinstance(fp8, bool):
        check_dtype("fp8", fp8)


def is_fp8(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype) in _BOUNDS


def bound_of(dtype: DTypeLike) -> float:
    """The largest code that is written in a format."""
    return _BOUNDS[jnp.dtype(dtype)]


def needs_widening(dtype: DTypeLike) -> bool:
    """Whether this is an FP8 format that the default device's kernels must decode by hand."""
    return is_fp8(dtype) and not resolve(dtype=dtype).native


def check_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    checks.option(name, jnp.dtype(dtype).name, [FN.name, FNUZ.name])
    return jnp.dtype(dtype)


def _native_dtype(chip: str) -> np.dtype | None:
    if re.fullmatch(r"gfx94[012]", chip):
        return FNUZ
    nvidia = re.fullmatch(r"sm_(\d+)", chip)
    has_fn = re.match(r"gfx(95.|12..)$|TPU ?v?[78]", chip) or (nvidia and int(nvidia[1]) >= 89)
    return FN if has_fn else None
