"""The benchmark's results as JSON, a table and a plot."""

import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

Result = dict[str, Any]

HEADER = (
    "| Operation | Shape | jaxspec | XLA | Peer | Peer / jaxspec | Copy rate | Matrix rate |\n"
    "|---|---|---|---|---|---|---|---|"
)


def speedup(result: Result) -> float | None:
    times = result["us"]
    return times["peer"] / times["jaxspec"] if "peer" in times else None


def row(result: Result) -> str:
    numbers = [(result["us"].get(name), ".1f") for name in ("jaxspec", "xla", "peer")]
    numbers += [(speedup(result), ".2f"), (result["bandwidth"], ".0%"), (result["matrix"], ".0%")]
    cells = [format(number, style) if number else "" for number, style in numbers]
    return f"| {' | '.join([result['operation'], result['shape'], *cells])} |"


def mean_speedups(results: list[Result]) -> dict[str, float]:
    """The geometric mean over each operation's headline shapes, if a peer ran at all of them."""
    ratios: dict[str, list[Any]] = {}
    for result in results:
        if result["headline"]:
            ratios.setdefault(result["operation"], []).append(speedup(result))
    return {name: geometric_mean(values) for name, values in ratios.items() if all(values)}


def save(results: list[Result], machine: dict[str, Any], folder: Path) -> None:
    record = {**machine, "speedups": mean_speedups(results), "results": results}
    (folder / "kernels.json").write_text(json.dumps(record, indent=1))
    (folder / "kernels.md").write_text("\n".join([HEADER, *map(row, results), ""]))


def plot(results: list[Result], device: str, path: Path) -> None:
    figure = Figure(figsize=(9, 1.5 + len(results) / 5), layout="constrained")
    axes = figure.subplots()
    labels = [f"{result['operation']}: {result['shape']}" for result in results]
    for name, marker in ("jaxspec", "o"), ("peer", "s"), ("xla", "x"):
        times = [result["us"].get(name, float("nan")) for result in results]
        axes.plot(times, labels, marker, label=name)
    axes.set(xscale="log", xlabel="GPU time per call (µs)", title=device, ylim=(len(labels), -1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(path)
