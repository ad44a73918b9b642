from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxspec import fp8

FN, FNUZ = (jnp.float8_e4m3fn, 448, True), (jnp.float8_e4m3fnuz, 224, True)
WIDENED = jnp.float8_e4m3fn, 448, False


def instinct(*models):
    return [f"AMD Instinct {model}" for model in models]


# The format, the capabilities that have it, and the names of those devices.
DEVICES = [
    (WIDENED, ["gfx908", "gfx90a"], instinct("MI100", "MI210", "MI250X", "MI250X / MI250")),
    (FNUZ, ["gfx940", "gfx941", "gfx942"], instinct("MI300A", "MI300X VF", "MI308X HF", "MI325X")),
    (FNUZ, [], ["MI300X", "gfx942:sramecc+:xnack-"]),
    (FN, ["gfx950"], [*instinct("MI350X", "MI355X VF"), "gfx950:sramecc+:xnack-"]),
    (WIDENED, ["gfx1030", "gfx1101"], ["AMD Radeon RX 7700 XT", "AMD Radeon PRO V710"]),
    (FN, ["gfx1200", "gfx1201"], ["AMD Radeon RX 9070 XT", "AMD Radeon AI PRO R9700"]),
    (FN, ["gfx1250", "gfx1250-strict"], instinct("MI455X")),
    (WIDENED, ["7.0", "8.0", "8.6"], ["Tesla V100-SXM2-16GB", "NVIDIA A100-SXM4-80GB"]),
    (FN, ["8.9", "9.0", "9.0a", "10.0", "12.0"], ["NVIDIA L4", "NVIDIA H100 80GB HBM3"]),
    (FN, [], ["NVIDIA H200", "NVIDIA B200 MIG 1g.23gb", "TPU7x", "TPU8i", "TPU8t"]),
    (WIDENED, [], ["TPU v4", "TPU v4 lite", "TPU v5 lite", "TPU v5p", "TPU v6 lite", "cpu"]),
]


def device(name, capability="unknown"):
    return SimpleNamespace(device_kind=name, compute_capability=capability)


@pytest.mark.parametrize(("expected", "capabilities", "names"), DEVICES)
def test_each_device_by_capability_and_by_name(expected, capabilities, names):
    for capability in capabilities:
        vague = "AMD Radeon Graphics" if "gfx" in capability else "NVIDIA Graphics Device"
        assert fp8.resolve(device(vague, capability)) == expected, capability
    for name in names:
        assert fp8.resolve(device(name)) == expected, name


def test_the_capability_outranks_the_name():
    assert fp8.resolve(device("AMD Instinct MI300X", "gfx950")) == FN


def test_an_unknown_amd_device_needs_an_override():
    unknown = device("AMD Radeon Graphics")
    with pytest.raises(ValueError, match="which FP8 format the AMD device 'AMD Radeon Graphics'"):
        fp8.resolve(unknown)
    assert fp8.resolve(unknown, dtype=jnp.float8_e4m3fnuz) == (jnp.float8_e4m3fnuz, 224, False)


def test_an_override_is_native_only_if_the_chip_agrees():
    assert fp8.resolve("gfx942", dtype="float8_e4m3fn") == WIDENED
    assert fp8.resolve("sm_100", dtype="float8_e4m3fn") == FN
    with pytest.raises(ValueError, match=r"dtype must be one of .*; got 'float8_e5m2'"):
        fp8.resolve(dtype=jnp.float8_e5m2)


def test_the_default_device_is_jaxs():
    assert fp8.resolve() == fp8.resolve(jax.devices()[0])
    for cpu in ("cpu", jax.devices("cpu")[0]):
        with jax.default_device(cpu):
            assert fp8.resolve() == WIDENED
