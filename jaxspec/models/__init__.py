"""Language models in Flax NNX, and their tokenizers, from published checkpoints."""

from jaxspec.models.checkpoint import CheckpointError
from jaxspec.models.config import LlamaConfig
from jaxspec.models.indexer import Indexer, IndexerConfig
from jaxspec.models.llama import Llama
from jaxspec.models.loading import load, load_config
from jaxspec.models.rope import Rope
from jaxspec.models.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "CheckpointError",
    "Indexer",
    "IndexerConfig",
    "Llama",
    "LlamaConfig",
    "Rope",
    "Tokenizer",
    "load",
    "load_config",
    "load_tokenizer",
]
