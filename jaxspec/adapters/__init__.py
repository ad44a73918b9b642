"""Your own model or drafter, from a function and its weights.

The function is called with the weights first. For Linen, give `module.apply` and the variables.
An NNX module is a pytree, so it is either the weights or, if it is callable, the function.
A bound method or a closure works too: the weights that it reaches are read at each call.
"""

from jaxspec.adapters.attention import cached, recomputing
from jaxspec.adapters.drafters import drafter
from jaxspec.adapters.hidden_states import with_embeddings
from jaxspec.adapters.recurrence import recurrent

__all__ = ["cached", "drafter", "recomputing", "recurrent", "with_embeddings"]
