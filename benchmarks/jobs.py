"""Whole jobs on a GPU, through jaxspec and through vLLM, with random weights shaped like Llama's.

Each engine and model has a process of its own, since it takes the whole of the GPU's memory.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from typing import Any

from benchmarks.workloads import chosen

Figures = dict[str, dict[str, Any]]  # by job


def run(python: list[str], module: str, only: str, options: list[str]) -> Figures:
    memory = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.94", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    environment, figures = os.environ | memory, {}
    for model in chosen(only):
        command = *python, "-m", f"benchmarks.{module}", model, only, *options
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout or ():
                print(line, end="", file=sys.stderr)
                if line.startswith('{"job"'):
                    row = json.loads(line)
                    figures[row["job"]] = row
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command)
    return figures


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
    ours, theirs = run([sys.executable], "jobs_jaxspec", only, []), {}
    if arguments.vllm:
        theirs = run(shlex.split(arguments.vllm), "jobs_vllm", only, [arguments.vllm_options])
    print(table(ours, theirs))


if __name__ == "__main__":
    main()
