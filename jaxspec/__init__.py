"""Exact speculative decoding for JAX."""

import importlib
from types import ModuleType

from jaxspec import adapters, diagnostics, fp8, processors
from jaxspec.core.rope_hadamard import IndexRope
from jaxspec.core.sampling_params import Sampling
from jaxspec.core.tree import Tree
from jaxspec.core.verdict import Status, Verdict
from jaxspec.core.verify_methods import Thresholds
from jaxspec.decoding.state import Finish, Info, State
from jaxspec.decoding.step import decode_step, init
from jaxspec.dispatch import default_implementation
from jaxspec.drafters.growing import SampledTree, TopKTree
from jaxspec.drafters.lookup import NGramDrafter, SuffixDrafter
from jaxspec.drafters.stepwise import ModelDrafter
from jaxspec.engine.engine import Engine
from jaxspec.engine.generate import generate
from jaxspec.engine.prompt_cache import PromptCache
from jaxspec.engine.request import Generation, Request
from jaxspec.ops.attention.api import paged_attention
from jaxspec.ops.sampling.api import probabilities, sample
from jaxspec.ops.sparse.attention import sparse_attention
from jaxspec.ops.sparse.index_cache import IndexCache
from jaxspec.ops.sparse.index_scores import index_scores
from jaxspec.ops.sparse.index_write import prepare_index_queries, write_index_keys
from jaxspec.ops.sparse.top_k import index_top_k, top_k_indices
from jaxspec.ops.verification.api import verify
from jaxspec.ops.verification.api_probs import verify_probs
from jaxspec.protocols import Draft, Drafter, Model

__all__ = [
    "Draft",
    "Drafter",
    "Engine",
    "Finish",
    "Generation",
    "IndexCache",
    "IndexRope",
    "Info",
    "Model",
    "ModelDrafter",
    "NGramDrafter",
    "PromptCache",
    "Request",
    "SampledTree",
    "Sampling",
    "State",
    "Status",
    "SuffixDrafter",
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
    "paged_attention",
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
    # These load Flax, so they wait until they are asked for.
    if name in ("models", "testing", "training"):
        return importlib.import_module(f"jaxspec.{name}")
    raise AttributeError(f"module 'jaxspec' has no attribute {name!r}")
