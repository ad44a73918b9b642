"""The files of a checkpoint in transformers' layout, in a folder or on the Hugging Face Hub."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
from huggingface_hub import errors
from tqdm.auto import tqdm

Source = str | os.PathLike[str]
Tensors = dict[str, Callable[[], Any]]  # each gives an array, or what stands for one

# Where ModelOpt, AutoGPTQ and AutoAWQ describe their weights, which `config.json` may not.
QUANTIZER_FILES = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
# Small files, which are fetched together.
_CONFIGS = (
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    *QUANTIZER_FILES,
)
_PICKLE = "pytorch_model.bin"
_DTYPES = {
    "F32": np.float32,
    "BF16": jnp.bfloat16,
    "F16": np.float16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I8": np.int8,
    "U8": np.uint8,
    "I64": np.int64,
    "I32": np.int32,
    "BOOL": np.bool_,
}


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, or of a kind that is not supported."""


class Checkpoint:
    """Fetches and reads each file when it is first needed, all from one commit."""

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.source, self.revision = os.fspath(source), revision
        self.is_local = Path(source).expanduser().is_dir()
        if self.is_local and revision is not None:
            raise ValueError(
                f"revision is for a Hub id; got {revision!r} for the folder '{self.source}'"
            )

    @classmethod
    def of(cls, source: "Source | Checkpoint", revision: str | None = None) -> "Checkpoint":
        if isinstance(source, Checkpoint):
            return source if revision is None else cls(source.source, revision)
        return cls(source, revision)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """A multimodal checkpoint's has its text model's keys too."""
        config = _read_json(require(self._config_folder / "config.json"))
        if not isinstance(text := config.get("text_config"), dict):
            return config
        return text | {key: value for key, value in config.items() if value is not None}

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json")

    def read_json(self, name: str) -> dict[str, Any]:
        """An absent file reads as empty."""
        return _read_json((self._config_folder if name in _CONFIGS else self.fetch(name)) / name)

    @functools.cached_property
    def _config_folder(self) -> Path:
        return self.fetch(*_CONFIGS)

    def tensors(self) -> Tensors:
        """A function to read each tensor, from a single file, from shards or from a pickle."""
        whole, index = "model.safetensors", "model.safetensors.index.json"
        folder, shards = self.fetch(whole, index), [whole]
        if not (folder / whole).is_file():
            if places := _read_json(folder / index).get("weight_map"):
                shards = sorted(set(places.values()))
                self.fetch(*shards)
            elif (self.fetch(_PICKLE) / _PICKLE).is_file():
                return _read_pickle(folder / _PICKLE)
        paths = [require(folder / shard) for shard in shards]
        return {name: read for path in paths for name, read in _map_tensors(path).items()}

    def fetch(self, *patterns: str) -> Path:
        """The checkpoint's folder. For a Hub id, the files that match are downloaded into it."""
        if self.is_local:
            return Path(self.source).expanduser()
        try:
            snapshot = huggingface_hub.snapshot_download(
                self.source,
                revision=self.revision,
                allow_patterns=list(patterns),
                tqdm_class=_SlowDownloadBar,
            )
        except errors.HFValidationError as error:
            raise CheckpointError(
                f"'{self.source}' is neither a folder nor a model's Hub id: {error}"
            ) from error
        except OSError as error:
            # The Hub's advice, such as to log in, comes after its first line.
            advice = " ".join(str(error).split())
            raise CheckpointError(
                f"cannot get '{self.source}' from the Hugging Face Hub, and no folder has that "
                f"name: {advice}"
            ) from error
        except Exception as error:  # the Hub's HTTP and Xet clients share no error type
            raise CheckpointError(
                f"the download of '{self.source}' from the Hugging Face Hub failed ({error}); "
                "try again, which keeps the files that are complete"
            ) from error
        self.revision = Path(snapshot).name  # the commit, since a branch can move
        return Path(snapshot)


class _SlowDownloadBar(tqdm):
    """Stays hidden while files come from the cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(delay=2, leave=False, disable=None)
        super().__init__(*args, **kwargs)


def require(path: Path) -> Path:
    if not path.is_file():
        raise CheckpointError(f"{path.parent} has no {path.name}")
    return path


def _read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} must hold a JSON object; got {contents!r:.40}")
    return contents


def _read_pickle(path: Path) -> Tensors:
    """A pickle can run code, so it is read only by PyTorch's loader for weights alone."""
    try:
        import torch
    except ImportError as error:
        raise CheckpointError(f"reading {path} needs PyTorch; run `pip install torch`") from error
    try:
        tensors = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        raise CheckpointError(f"{path} is damaged, or holds more than weights: {error}") from error

    def read(name: str) -> np.ndarray:
        if not isinstance(tensor := tensors[name], torch.Tensor):
            raise CheckpointError(f"{name} in {path} must be a tensor; got {type(tensor).__name__}")
        # NumPy lacks some of PyTorch's types, so they go by their bytes.
        data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
        return data.view(jnp.dtype(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)

    return {name: functools.partial(read, name) for name in tensors}


def _map_tensors(path: Path) -> Tensors:
    """Memory-maps a file. safetensors checks it, but cannot give NumPy an FP8 tensor."""
    try:
        safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"tensor {name} has the unsupported type {entry['dtype']}")

    def read(entry: dict[str, Any]) -> np.ndarray:
        # A mapping for each tensor, so that its pages are released with it.
        offset, dtype = start + entry["data_offsets"][0], _DTYPES[entry["dtype"]]
        return np.asarray(np.memmap(path, dtype, "r", offset, tuple(entry["shape"])))

    return {name: functools.partial(read, entry) for name, entry in header.items()}
