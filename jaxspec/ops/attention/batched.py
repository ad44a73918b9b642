"""One sequence's attention, and what `vmap` makes of it when rows have keys in common."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxspec.core.indexing import take
from jaxspec.core.sharing import Cascade, Runs, Sharing
from jaxspec.core.visibility import Visibility
from jaxspec.dispatch import Implementation, run
from jaxspec.ops.attention import xla
from jaxspec.pallas.attention import cascade, paged
from jaxspec.pallas.lowering import Backend
from jaxspec.utils.vmap import in_axes, with_batch_axis


class Attention(NamedTuple):
    """The `arguments` of each method are those of `xla.attend`."""

    implementation: Implementation | None
    architecture: str | None

    def __call__(self, sharing: Sharing | None, *arguments: Any) -> Array:
        if isinstance(sharing, Runs):
            return self._packed(sharing, *arguments)
        # In a window, each row sees another part of a prefix.
        if sharing is None or arguments[4].oldest is not None:
            return self._alone(*arguments)
        return self._cascaded(sharing, *arguments)

    def _either(self, in_xla: Callable[..., Array], kernel: Any, *arguments: Any) -> Array:
        return run(
            self.implementation,
            lambda: in_xla(*arguments),
            lambda backend: kernel(*arguments, backend=backend, architecture=self.architecture),
        )

    def _alone(self, *arguments: Any) -> Array:
        return self._either(xla.attend, paged.attend, *arguments)

    def _packed(self, runs: Runs, *arguments: Any) -> Array:
        """For one token. Under `vmap`, the tokens of a run share one read of its keys."""
        one = custom_vmap(lambda _, *arguments: xla.attend(*arguments))

        @one.def_vmap
        def _(size: int, mapped: list[Any], runs: Runs, *arguments: Any) -> tuple[Array, bool]:
            q, keys, values, tables, each, scale = arguments
            q, tables, each = with_batch_axis(size, (mapped[1], *mapped[4:6]), (q, tables, each))
            lasts = runs.firsts + runs.counts - 1
            length = jnp.where(runs.counts > 0, take(each.length, lasts), 0)
            oldest = None if each.oldest is None else each.oldest[:, 0]
            visibility = Visibility(take(each.start, runs.firsts), length, oldest, None)
            arguments = q[:, 0], keys, values, take(tables, runs.firsts), runs, visibility, scale
            return self._either(xla.attend_runs, paged.attend_runs, *arguments)[:, None], True

        return one(runs, *arguments)

    def _cascaded(self, shared: Cascade, *arguments: Any) -> Array:
        """Under the `vmap` over sequences, the kernels read each span once."""
        one = custom_vmap(lambda _, *arguments: xla.attend(*arguments))

        @one.def_vmap
        def _(size: int, mapped: list[Any], shared: Cascade, *arguments: Any) -> tuple[Array, bool]:
            axes = in_axes(tuple(mapped[1:]))
            apart = functools.partial(jax.vmap, in_axes=axes, axis_size=size)
            common = mapped[0].spans, mapped[2:4], mapped[6]
            if not mapped[0].ends or any(jax.tree.leaves(common)):  # some other `vmap`
                return apart(self._alone)(*arguments), True

            def together(*arguments: Any, backend: Backend, architecture: str | None) -> Array:
                q, keys, values, tables, _, scale = arguments
                q, tables = with_batch_axis(size, (mapped[1], mapped[4]), (q, tables))
                options: dict[str, Any] = {"backend": backend, "architecture": architecture}
                rest = shared.spans, scale, shared.ends.shape[1]
                sums = cascade.attend_spans(q, keys, values, tables, *rest, **options)
                tail: Any = functools.partial(paged.attend, **options)
                return jax.vmap(tail, (*axes, 0))(*arguments, cascade.Prefix(shared.ends, sums))

            return self._either(apart(xla.attend), together, *arguments), True

        return one(shared, *arguments)
