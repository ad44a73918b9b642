"""Loads and saves draft heads in their published layouts."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.numpy
from flax import nnx

from jaxspec.drafters.stepwise import ModelDrafter
from jaxspec.models.checkpoints.checkpoint import Checkpoint, CheckpointError, Source
from jaxspec.models.checkpoints.config_keys import check_options, describe_architecture
from jaxspec.models.heads import mask_embedding
from jaxspec.models.heads.base import Head
from jaxspec.models.heads.config import VERSION
from jaxspec.models.heads.deepseek_dspark import DeepseekDSpark
from jaxspec.models.heads.deepseek_mtp import DeepseekMTP
from jaxspec.models.heads.dflash import DFlash
from jaxspec.models.heads.dflash2 import DFlash2
from jaxspec.models.heads.dspark import DSpark
from jaxspec.models.heads.eagle3 import Eagle3
from jaxspec.models.heads.latent_mtp import LatentMTP
from jaxspec.models.heads.mtp import MTP
from jaxspec.models.heads.targets import check_embeddings
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.loading import load
from jaxspec.models.qwen.mtp import Qwen35MTP
from jaxspec.protocols import Drafter
from jaxspec.utils import checks

HEADS: tuple[type[Head], ...] = (
    Eagle3,
    DFlash,
    DFlash2,
    DSpark,
    MTP,
    Qwen35MTP,
    LatentMTP,
    DeepseekMTP,
    DeepseekDSpark,
)

_FORMAT = {VERSION: 1}  # which a head without the key has too
_FLAX_LAYERS = nnx.List, nnx.Embed, nnx.RMSNorm, nnx.LayerNorm


def head_class(kind: str, target: LanguageModel) -> type[Head]:
    """The class of this kind of head for the target's family."""
    check_embeddings(target)
    fitting = {head.kind: head for head in HEADS if head.fits(target)}
    checks.option(f"a head for a {type(target).__name__}", kind, tuple(fitting))
    return fitting[kind]


def announced_head(checkpoint: Checkpoint) -> type[Head] | None:
    """The class of the head that a checkpoint's config describes, if any."""
    return next((head for head in HEADS if head.announced_by(checkpoint.config)), None)


def holds_draft_model(checkpoint: Checkpoint, target_config: Any) -> bool:
    """Whether it is a whole model that would draft for this target, and not a head."""
    head = announced_head(checkpoint)
    if head is None or target_config is None:
        return head is None
    return head.serves_another_model(checkpoint.config, target_config)


def load_head(
    source: Source | Checkpoint, target: LanguageModel, *, revision: str | None = None
) -> Head:
    """Loads a head of any kind, in the target's dtype. An MTP head may share the target's folder.

    Raises:
        CheckpointError: Naming the option, the tensor or the size that does not fit.
    """
    check_embeddings(target)
    checkpoint = Checkpoint.of(source, revision)
    if (cls := announced_head(checkpoint)) is None:
        kinds = ", ".join(dict.fromkeys(head.kind for head in HEADS))
        raise CheckpointError(
            f"'{checkpoint.source}' holds no head in a known layout ({kinds}); "
            f"it has {describe_architecture(checkpoint.config)}"
        )
    check_options(checkpoint.config, _FORMAT)
    head = cls.restore(checkpoint.config, checkpoint.tensors(), target)
    head.check_target(target)
    head.read_other_files(checkpoint)
    return head


def load_drafter(
    source: Source | Checkpoint,
    target: LanguageModel,
    *,
    revision: str | None = None,
    **options: Any,
) -> Drafter:
    """A drafter from a head or a small model. `options` are `num_drafts`, `tree` and the like."""
    checkpoint = Checkpoint.of(source, revision)
    if holds_draft_model(checkpoint, getattr(target, "config", None)):
        return ModelDrafter(load(checkpoint, dtype=getattr(target, "dtype", None)), **options)
    return load_head(checkpoint, target).drafter(target, **options)


def save_head(head: Head, folder: Source) -> None:
    """Writes `config.json` and the weights, all or none, and replaces nothing."""
    _check_layers_are_ours(head)
    config, tensors = head.export()
    folder = vacant_folder(folder)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        weights, settings = Path(staging, "model.safetensors"), Path(staging, "config.json")
        try:
            safetensors.numpy.save_file(tensors, weights, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write to {folder}: {error}") from error
        settings.write_text(json.dumps(config | _FORMAT, indent=2) + "\n")
        _move_all([weights, *head.write_other_files(Path(staging)), settings], folder)


def vacant_folder(folder: Source) -> Path:
    """Makes the folder if need be, and checks that a head can be saved in it."""
    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise type(error)(f"cannot write to the folder {path}: {error.strerror}") from error
    names = "config.json", "*.safetensors", mask_embedding.FILE
    if taken := [file for name in names for file in path.glob(name)]:
        raise FileExistsError(f"{taken[0]} exists; choose another folder, or remove it")
    return path


def _check_layers_are_ours(head: Head) -> None:
    for path, node in nnx.iter_graph(head):
        is_ours = type(node) in _FLAX_LAYERS or type(node).__module__.startswith("jaxspec.")
        if path and isinstance(node, nnx.Module) and not is_ours:
            raise TypeError(
                f"a saved head has no place for the {type(node).__name__} at "
                f"{'.'.join(map(str, path))}; merge it into the layer's weight before saving"
            )


def _move_all(files: list[Path], folder: Path) -> None:
    """Moves every file into the folder, or none."""
    for file in files:
        with file.open("rb+") as written:
            os.fsync(written.fileno())
    with contextlib.ExitStack() as undo:
        for file in files:
            # Creating the name fails if another process got there first. It also gives the
            # umask's mode, where safetensors makes its files private.
            (place := folder / file.name).touch(exist_ok=False)
            undo.callback(place.unlink)
            shutil.copymode(place, file)
            file.replace(place)
        undo.pop_all()
