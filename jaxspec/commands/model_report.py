"""`doctor --model`: whether a checkpoint is supported, and what it needs, from its config."""

from collections.abc import Iterator
from typing import Any

from jaxspec.models import memory
from jaxspec.models.checkpoints.checkpoint import Checkpoint, CheckpointError
from jaxspec.models.checkpoints.config_keys import describe_architecture
from jaxspec.models.checkpoints.storage import Quantization
from jaxspec.models.heads.loading import announced_head
from jaxspec.models.loading import describe, load_config, stated_dtype
from jaxspec.utils import checks

_CONTEXT = 32_768


def report(source: str, num_devices: int, context: int | None) -> Iterator[tuple[str, str]]:
    """Labelled lines. Sizes are for GPUs, which compute in the checkpoint's own dtype."""
    checkpoint, num_devices = Checkpoint(source), checks.count("--devices", num_devices, 1)
    config, dtype = load_config(checkpoint), stated_dtype(checkpoint)
    context = min(_CONTEXT, config.max_length) if context is None else context
    if checks.count("--context", context, 1) > config.max_length:
        raise ValueError(
            f"--context must be at most the model's {config.max_length}; got {context}"
        )
    quantization = Quantization.from_json(checkpoint.config)
    yield "model", f"{describe_architecture(checkpoint.config)}: supported"
    yield "types", ", ".join([dtype.name, *quantization.labels])

    modules: dict[str, Any] = {"weights": describe(checkpoint, config, dtype)}
    if (head := announced_head(checkpoint)) is not None:
        try:
            shapes = head.describe(checkpoint.config, modules["weights"])
            modules["MTP head" if head.kind == "mtp" else "draft head"] = memory.as_stored(
                shapes, quantization
            )
        except CheckpointError as error:
            yield "draft head", f"not supported: {error}"

    sizes = {name: memory.weight_bytes(each, num_devices) for name, each in modules.items()}
    sizes["cache"] = sum(memory.cache_bytes(x, context, num_devices) for x in modules.values())
    yield "on each device", f"of {num_devices}, with one sequence of {context:,} tokens:"
    for label, size in (sizes | {"total": sum(sizes.values())}).items():
        yield f"  {label}", memory.gigabytes(size)
