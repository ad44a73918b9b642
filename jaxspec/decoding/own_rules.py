"""Makes a user's acceptance rule safe to commit. Whether it is exact is the user's affair."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxspec.core.indexing import PADDING, take
from jaxspec.core.logit_stats import is_bad_row
from jaxspec.core.tree import Tree
from jaxspec.core.verdict import Status, Verdict
from jaxspec.utils import checks


def checked_verdict(
    verdict: Verdict, drafts: Int[Array, " K"], tree: Tree, logits: Float[Array, "K+1 vocab"]
) -> Verdict:
    """Cuts a verdict to what the caches hold, since they have read the drafts and nothing else.

    The first accepted token that is not a draft on the tree's path becomes the last. A token that
    the target lacks, or that follows a row that is no distribution, ends the sequence.
    """
    if not isinstance(verdict, Verdict):
        raise TypeError(f"method must return a jaxspec.Verdict; got a {type(verdict).__name__}")
    (size, vocab), places = logits.shape, jnp.arange(len(logits), dtype=jnp.int32)
    shapes = (size,), (), (size,), ()
    names = (f"the verdict's {name}" for name in Verdict._fields)
    tokens, count, path, status = map(checks.integers, names, verdict, shapes)

    path, is_known = path.at[0].set(0), (tokens >= 0) & (tokens < vocab)
    is_usable = is_known & ~is_bad_row(logits).at[path].get(mode="clip")
    is_child = (path[1:] > 0) & (take(tree.parents, path[1:], fill=PADDING) == path[:-1])
    is_draft = tokens[:-1] == take(jnp.append(PADDING, drafts), path[1:], fill=PADDING)
    follows = is_usable[:-1] & is_child & is_draft & (places[:-1] < count)
    count = jnp.argmin(jnp.append(follows, False)).astype(jnp.int32)
    return Verdict(
        jnp.where(places < count + is_usable[count], tokens, PADDING),
        count,
        jnp.where(places <= count, path, PADDING),
        status | jnp.where(is_usable[count], 0, Status.BAD_TARGET_ROW.value),
    )
