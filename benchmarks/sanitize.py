"""Runs the kernels of the benchmarks and of the catalogue under NVIDIA's compute-sanitizer.

XLA packs its buffers together, which hides most stray accesses. So each launch is recorded with its
inputs, and replayed by PyTorch with an allocation for each array.
"""

import argparse
import functools
import hashlib
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import Array

from jaxspec.pallas.lowering import Program, launcher
from jaxspec.utils import devices

# How many of a grid's programs each tool runs. A race in shared memory is within one program.
TOOLS = {"memcheck": sys.maxsize, "racecheck": 16}


def calls() -> Iterator[tuple[str, Callable[[], Any]]]:
    """The benchmarks have real values, and the catalogue has every kernel."""
    from benchmarks import attention, quantized, sparse, verify
    from jaxspec.catalogue import OPERATIONS

    for group in verify, attention, sparse, quantized:
        for entry in group.entries():
            yield entry.operation, lambda entry=entry: entry.build().calls["jaxspec"](0)
    for operation, examples in OPERATIONS.items():
        for example in examples.values():
            call = jax.jit(functools.partial(example, implementation="triton"))
            yield operation, lambda call=call: call(jax.random.key(0))


def record(call: Callable[[], Any], folder: Path) -> None:
    """Saves the first launch of each program, with the bytes of its inputs."""
    run_program, architecture = launcher.run_program, _architecture()

    def save(program: Program, *inputs: Array) -> None:
        path = folder / f"{program.name}-{hashlib.sha256(program.source.encode()).hexdigest()[:12]}"
        if not path.exists():
            program.compile(architecture)  # into Triton's cache, since the sanitizer is slow
            arrays = [np.asarray(x).reshape(-1).view(np.uint8) for x in inputs]
            with path.open("wb") as file:  # the catalogue has gigabytes of zeros
                pickle.dump((program, [x if x.any() else x.size for x in arrays]), file, protocol=5)

    def save_and_run(program: Program, inputs: Sequence[Array]) -> list[Array]:
        jax.debug.callback(functools.partial(save, program), *inputs)
        return run_program(program, inputs)

    with (
        mock.patch.object(launcher, "run_program", save_and_run),
        mock.patch("benchmarks.peers.entrant", return_value={}),  # some take minutes to build
    ):
        jax.block_until_ready(call())
        jax.effects_barrier()


def replay(folder: str, architecture: str, most_programs: int) -> None:
    import torch

    def on_device(contents: np.ndarray | int) -> Any:
        if isinstance(contents, int):
            return torch.zeros(contents, dtype=torch.uint8, device="cuda")
        return torch.tensor(contents, device="cuda")

    for path in sorted(Path(folder).iterdir()):
        program, inputs = pickle.loads(path.read_bytes())
        outputs = [out.size * out.dtype.itemsize for out in program.new_outputs]
        arrays = [on_device(contents) for contents in (*inputs, *outputs)]
        program.compile(architecture)[min(program.grid_size, most_programs), 1, 1](*arrays)
        torch.cuda.synchronize()
        print(f"ran {path.name}", flush=True)


def sanitize(folder: str, tool: str) -> bool:
    code = f"from benchmarks.sanitize import replay; replay{folder, _architecture(), TOOLS[tool]}"
    options = f"--tool={tool}", "--target-processes=application-only", "--error-exitcode=1"
    quiet = "--report-api-errors=no"  # Triton tries a newer driver call, and then an older one
    command = "compute-sanitizer", *options, quiet, sys.executable, "-c", code
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=environment, check=False).returncode == 0


def check_share(only: str, num_jobs: int, job: int) -> tuple[set[str], bool]:
    """The programs that this job checked, and whether they are clean."""
    with tempfile.TemporaryDirectory() as folder:
        for call in [call for name, call in calls() if re.search(only, name)][job::num_jobs]:
            record(call, Path(folder))
        are_clean = [sanitize(folder, tool) for tool in TOOLS]
        return {path.name for path in Path(folder).iterdir()}, all(are_clean)


def _architecture() -> str:
    return str(devices.architecture_of(devices.default_device()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sanitize", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the operations to run")
    parser.add_argument("--jobs", type=int, default=8, help="processes (%(default)s)")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # which gives memory back
    check = functools.partial(check_share, options.only, options.jobs)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        shares, are_clean = zip(*pool.map(check, range(options.jobs)), strict=True)
    if not (programs := set().union(*shares)):
        parser.error(f"no operation matches {options.only!r}")
    kernels = {program.partition("-")[0] for program in programs}
    outcome = "clean" if all(are_clean) else "NOT clean"
    print(f"{len(programs)} programs of {len(kernels)} kernels: {outcome}")
    sys.exit(not all(are_clean))


if __name__ == "__main__":
    main()
