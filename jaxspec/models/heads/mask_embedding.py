"""`mask_embedding.pt`, in which a DFlash head may have a trained embedding for its mask token."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxspec.models.checkpoints.checkpoint import CheckpointError

FILE = "mask_embedding.pt"


def read(path: Path, token: int, width: int) -> Float[np.ndarray, " hidden"]:
    """It holds a tensor, alone or with the token's id."""
    torch = _torch()
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        saved = saved if isinstance(saved, dict) else {"embedding": saved}
        embedding = saved["embedding"].detach().float().numpy()
    except Exception as error:
        raise CheckpointError(f"{path} is damaged, or holds no embedding: {error}") from error
    if (stated := saved.get("mask_token_id", token)) != token:
        raise CheckpointError(f"{path} has mask_token_id {stated}, and config.json has {token}")
    if saved.get("per_position"):
        raise CheckpointError(f"{path} has per_position=True, which is not supported")
    if embedding.size != width:
        raise CheckpointError(f"{path} must hold {width} values; got shape {embedding.shape}")
    return embedding.ravel()


def write(path: Path, token: int, embedding: Float[np.ndarray, " hidden"]) -> None:
    torch = _torch()
    torch.save({"embedding": torch.from_numpy(embedding), "mask_token_id": token}, path)


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise CheckpointError(
            f"the head's {FILE} needs PyTorch; run `pip install torch`"
        ) from error
    return torch
