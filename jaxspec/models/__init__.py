"""Language models and draft heads in Flax NNX, and tokenizers, from published checkpoints."""

from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.checkpoints.tokenizer import Tokenizer, load_tokenizer
from jaxspec.models.deepseek.indexer import Indexer, IndexerConfig
from jaxspec.models.deepseek.v4.attention import DeepseekAttention
from jaxspec.models.deepseek.v4.config import DeepseekV4Config
from jaxspec.models.deepseek.v4.model import DeepseekV4
from jaxspec.models.deepseek.v32.config import DeepseekV32Config
from jaxspec.models.deepseek.v32.model import DeepseekV32
from jaxspec.models.experts import ExpertsConfig
from jaxspec.models.heads.deepseek_dspark import DeepseekDSpark, DeepseekDSparkConfig
from jaxspec.models.heads.deepseek_mtp import DeepseekMTP
from jaxspec.models.heads.dflash import DFlash
from jaxspec.models.heads.dflash2 import DFlash2, DFlash2Config
from jaxspec.models.heads.dflash_config import DFlashConfig
from jaxspec.models.heads.dspark import DSpark, DSparkConfig
from jaxspec.models.heads.eagle3 import Eagle3, Eagle3Config
from jaxspec.models.heads.latent_mtp import LatentMTP
from jaxspec.models.heads.loading import load_drafter, load_head, save_head
from jaxspec.models.heads.mtp import MTP
from jaxspec.models.llama.config import LlamaConfig
from jaxspec.models.llama.model import Llama
from jaxspec.models.loading import load, load_config
from jaxspec.models.quantization import quantize
from jaxspec.models.qwen.config import Qwen35Config
from jaxspec.models.qwen.model import Qwen35
from jaxspec.models.qwen.mtp import Qwen35MTP
from jaxspec.models.rope import Rope
from jaxspec.models.sharding import shard
from jaxspec.models.weights import dequantize

__all__ = [
    "MTP",
    "CheckpointError",
    "DFlash",
    "DFlash2",
    "DFlash2Config",
    "DFlashConfig",
    "DSpark",
    "DSparkConfig",
    "DeepseekAttention",
    "DeepseekDSpark",
    "DeepseekDSparkConfig",
    "DeepseekMTP",
    "DeepseekV4",
    "DeepseekV4Config",
    "DeepseekV32",
    "DeepseekV32Config",
    "Eagle3",
    "Eagle3Config",
    "ExpertsConfig",
    "Indexer",
    "IndexerConfig",
    "LatentMTP",
    "Llama",
    "LlamaConfig",
    "Qwen35",
    "Qwen35Config",
    "Qwen35MTP",
    "Rope",
    "Tokenizer",
    "dequantize",
    "load",
    "load_config",
    "load_drafter",
    "load_head",
    "load_tokenizer",
    "quantize",
    "save_head",
    "shard",
]
