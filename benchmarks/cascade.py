"""What cascade attention gains on a GPU, by the prefix's length and the size of a group."""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from benchmarks.synthetic import normal
from benchmarks.timing import kernel_times
from jaxspec import paged_attention
from jaxspec.core.sharing import CASCADE_AXES, Cascade
from jaxspec.engine.cascades import cascade_for
from jaxspec.engine.packing import pad_rows
from jaxspec.ops.attention.paged_cache import PAGE_SIZE

BATCH, OWN, PREFIXES, GROUPS = 256, 256, (128, 512, 2048, 8192), (1, 2, 4, 16, 256)
_WIDTH = (max(PREFIXES) + OWN) // PAGE_SIZE


@jax.jit
def attend(
    q: Array, pools: list[Array], tables: Array, start: Array, cascade: Cascade | None
) -> Array:
    def one(q: Array, table: Array, sharing: Cascade | None) -> Array:
        return paged_attention(q, *pools, table, start, scale=128**-0.5, sharing=sharing)

    return jax.vmap(one, (0, 0, cascade and CASCADE_AXES))(q, tables, cascade)


def speedup(q: Array, pools: list[Array], prefix: int, group: int) -> float:
    """Over reading the same pages for each sequence, with a group's sequences side by side."""
    pages, shared = np.arange(BATCH * _WIDTH).reshape(BATCH, _WIDTH), prefix // PAGE_SIZE
    pages[:, :shared] = np.repeat(pages[::group, :shared], group, axis=0)
    tables = pages[:, : shared + OWN // PAGE_SIZE].tolist()
    arguments = q, pools, jnp.asarray(pad_rows(tables, _WIDTH)), jnp.int32(prefix + OWN - 1)
    forced = cascade_for(tables, lambda _, num_pages: num_pages > 0)  # even where it loses
    apart, once = (
        sum(kernel_times(lambda _, cascade=cascade: attend(*arguments, cascade)).values())
        for cascade in (None, jax.device_put(forced))
    )
    return apart / once


def plot(speedups: dict[int, list[float]], path: Path) -> None:
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for group, values in reversed(speedups.items()):
        axes.loglog(PREFIXES, values, marker="o", label=str(group))
    axes.minorticks_off()
    axes.set_xticks(PREFIXES, [f"{prefix:,}" for prefix in PREFIXES])
    axes.set_yticks(ticks := [1, 2, 4, 8], [f"{tick}x" for tick in ticks])
    axes.set(xlabel="Tokens in common", ylabel="Speed-up of attention")
    axes.grid(alpha=0.3)
    axes.legend(title="Sequences in a group", frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cascade", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("cascade.png"), help="(%(default)s)")
    path, q = parser.parse_args().out, normal(0, (BATCH, 1, 32, 128), jnp.bfloat16)
    pools = [normal(seed, (BATCH * _WIDTH, PAGE_SIZE, 8, 128), q.dtype) for seed in (1, 2)]
    speedups = {n: [round(speedup(q, pools, size, n), 2) for size in PREFIXES] for n in GROUPS}
    print(json.dumps(speedups))
    plot(speedups, path)


if __name__ == "__main__":
    main()
