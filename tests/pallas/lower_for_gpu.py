"""Lowers every operation for "cuda" or "rocm" through the real `triton_call`, with no GPU.

Only jaxlib's GPU runtime is replaced. Prints the launches in each jitted, twice-vmapped call.
"""

import functools
import json
import sys
from concurrent.futures import wait
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
from triton.backends.amd.compiler import HIPBackend

from jaxspec.catalogue import OPERATIONS
from jaxspec.pallas.lowering import launch, precompile
from jaxspec.utils import devices


def launches(example, platform):
    def call(seed):
        return example(jax.random.key(seed), implementation="triton")

    traced = jax.jit(jax.vmap(jax.vmap(call))).trace(jnp.zeros((2, 3), jnp.uint32))
    return traced.lower(lowering_platforms=(platform,)).as_text().count("@triton_kernel_call")


def updates_in_place(platform, runtime):
    """Also whether the kernel can be compiled ahead, and is then not compiled again."""

    def double(x, out):
        out[0][...], out[1][...] = 2 * x[...], x[...]

    def call(x):
        return launch(double, x, out=(x, x), backend="triton", input_output_aliases={0: 0})

    traced, before = jax.jit(call).trace(jnp.zeros(8)), runtime.TritonKernel.call_count
    wait(precompile(traced.jaxpr, platform))
    ahead = runtime.TritonKernel.call_count
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    # The runtime gives the kernel its buffers in order, so the aliased output must be the last.
    is_last = "output_tuple_indices = [1], operand_index = 0" in text
    return is_last and before + 1 == ahead == runtime.TritonKernel.call_count


def main(platform, chip):
    make_llir, runtime = HIPBackend.make_llir, mock.MagicMock()
    runtime.get_compute_capability.return_value = 90
    runtime.get_arch_details.return_value = "gfx942:sramecc+:xnack-"
    runtime.TritonKernelCall.return_value.to_proto.return_value = b""
    with (
        devices.assume(chip),
        mock.patch("jax_triton.triton_lib.triton_kernel_call_lib", runtime),
        mock.patch("jaxspec.dispatch.triton_problem", return_value=None),
    ):
        count = functools.partial(launches, platform=platform)
        counts = {name: count(next(iter(each.values()))) for name, each in OPERATIONS.items()}
        in_place = updates_in_place(platform, runtime)
    binaries = [call.args[4] for call in runtime.TritonKernel.call_args_list]
    if platform == "rocm":  # where they are passed as paths
        binaries = [Path(path).read_text("latin-1") for path in binaries]
    named = bool(binaries) and all(chip in binary for binary in binaries)
    report = {
        "launches": counts,
        "binaries_name_the_chip": named,
        "amd_compiler_is_patched": HIPBackend.make_llir is not make_llir,
        "updates_in_place": in_place,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
