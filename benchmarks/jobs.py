"""Whole jobs on a GPU, through jaxspec and through vLLM, with random weights shaped like Llama's.

Each engine and model has a process of its own, since it takes the whole of the GPU's memory.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Collection
from typing import Any

from benchmarks.workloads import MODELS, chosen

Figures = dict[str, dict[str, Any]]  # by job


def run(command: list[str], names: Collection[str]) -> Figures:
    """Ends the process and its own once these jobs have reported, since vLLM may never exit."""
    memory = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.94", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=os.environ | memory, **options) as child:
        try:
            figures = {}
            for line in child.stdout or ():
                print(line, end="", file=sys.stderr)
                if line.startswith('{"job"'):
                    row = json.loads(line)
                    figures[row["job"]] = row
                if len(figures) == len(names):
                    return figures
        finally:
            os.killpg(child.pid, signal.SIGKILL)
    raise RuntimeError(f"{shlex.join(command)} ended before it had timed every job")


def table(ours: Figures, theirs: Figures) -> str:
    rows = ["| Job | jaxspec, s | vLLM, s | vLLM over jaxspec |", "|---|---|---|---|"]
    for name, figures in ours.items():
        own, peer = figures["seconds"], theirs.get(name, {}).get("seconds")
        cells = f"{peer:.2f} | {peer / own:.2f}" if peer else " | "
        rows.append(f"| {name} | {own:.2f} | {cells} |")
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the jobs to run")
    parser.add_argument("--vllm", metavar="PYTHON", help="the command of a Python that has vLLM")
    parser.add_argument("--vllm-options", default="{}", metavar="JSON", help="more for its LLM")
    arguments = parser.parse_args()
    if not chosen(only := arguments.only):
        parser.error(f"no job matches {only!r}")
    ours: Figures = {}
    theirs: Figures = {}
    for model, jobs in chosen(only).items():
        ours |= run([sys.executable, "-m", "benchmarks.jobs_jaxspec", model, only], jobs)
        # vLLM has no way to round random weights to four bits.
        if arguments.vllm and MODELS[model].narrow != "int4":
            rest = "-m", "benchmarks.jobs_vllm", model, only, arguments.vllm_options
            theirs |= run([*shlex.split(arguments.vllm), *rest], jobs)
    print(table(ours, theirs))


if __name__ == "__main__":
    main()
