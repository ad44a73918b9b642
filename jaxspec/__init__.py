"""Exact speculative decoding for JAX."""

import importlib
from types import ModuleType

from jaxspec import adapters, diagnostics, fp8, processors
from jaxspec.coin_verification import verify_probs
from jaxspec.decoding import Finish, Info, State, decode_step, init
from jaxspec.drafters import ModelDrafter, NGramDrafter
from jaxspec.expansion import SampledTree, TopKTree
from jaxspec.generation import Generation, generate
from jaxspec.implementation import default_implementation
from jaxspec.protocols import Draft, Drafter, Model
from jaxspec.rules.chain import Status, Verdict
from jaxspec.rules.distribution import Sampling
from jaxspec.rules.methods import Thresholds
from jaxspec.rules.rotation import IndexRope
from jaxspec.rules.tree import Tree
from jaxspec.sampling import probabilities, sample
from jaxspec.sparse.attention import sparse_attention
from jaxspec.sparse.cache import IndexCache
from jaxspec.sparse.scores import index_scores
from jaxspec.sparse.selection import index_top_k, top_k_indices
from jaxspec.sparse.writing import prepare_index_queries, write_index_keys
from jaxspec.verification import verify

__all__ = [
    "Draft",
    "Drafter",
    "Finish",
    "Generation",
    "IndexCache",
    "IndexRope",
    "Info",
    "Model",
    "ModelDrafter",
    "NGramDrafter",
    "SampledTree",
    "Sampling",
    "State",
    "Status",
    "Thresholds",
    "TopKTree",
    "Tree",
    "Verdict",
    "adapters",
    "decode_step",
    "default_implementation",
    "diagnostics",
    "fp8",
    "generate",
    "index_scores",
    "index_top_k",
    "init",
    "prepare_index_queries",
    "probabilities",
    "processors",
    "sample",
    "sparse_attention",
    "top_k_indices",
    "verify",
    "verify_probs",
    "write_index_keys",
]


def __getattr__(name: str) -> ModuleType:
    # These load Flax or chex, so they wait until they are asked for.
    if name in ("models", "testing", "training"):
        return importlib.import_module(f"jaxspec.{name}")
    raise AttributeError(f"module 'jaxspec' has no attribute {name!r}")
