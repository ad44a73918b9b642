"""Exact speculative decoding for JAX."""

import importlib
from types import ModuleType

from jaxspec import fp8
from jaxspec.coin_verification import verify_probs
from jaxspec.decoding import Finish, Info, State, decode_step, init
from jaxspec.drafters import ModelDrafter, NGramDrafter
from jaxspec.generation import Generation, generate
from jaxspec.implementation import default_implementation
from jaxspec.protocols import Draft, Drafter, Model
from jaxspec.rules.chain import Status, Verdict
from jaxspec.rules.distribution import Sampling
from jaxspec.sampling import probabilities, sample
from jaxspec.verification import verify

__all__ = [
    "Draft",
    "Drafter",
    "Finish",
    "Generation",
    "Info",
    "Model",
    "ModelDrafter",
    "NGramDrafter",
    "Sampling",
    "State",
    "Status",
    "Verdict",
    "decode_step",
    "default_implementation",
    "fp8",
    "generate",
    "init",
    "probabilities",
    "sample",
    "verify",
    "verify_probs",
]


def __getattr__(name: str) -> ModuleType:
    # `jaxspec.models` loads Flax, so it waits until it is asked for.
    if name == "models":
        return importlib.import_module("jaxspec.models")
    raise AttributeError(f"module 'jaxspec' has no attribute {name!r}")
