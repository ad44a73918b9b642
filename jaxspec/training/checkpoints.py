"""Orbax checkpoints of a run, which only a run with the same settings can resume."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp


class Checkpoints:
    """Numbered pytrees in a folder. Each is written whole or not at all.

    Args:
        folder: Is made if it is missing.
        settings: All that the result depends on, by name: numbers, or a `digest`.
        keep: How many of the latest to keep; all by default.

    Raises:
        ValueError: If the folder holds a checkpoint with other settings, or a damaged one.
    """

    def __init__(
        self, folder: str | Path, settings: dict[str, Any], keep: int | None = None
    ) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, enable_async_checkpointing=False)
        self._settings, path = settings, Path(folder).expanduser().resolve()
        self._manager = ocp.CheckpointManager(
            path, options=options, item_handlers=ocp.StandardCheckpointHandler()
        )
        if self.numbers:
            with self._reading(latest := max(self.numbers)):
                if not (saved := self._manager.metadata(latest).custom_metadata):
                    raise ValueError("its settings cannot be read")
            if changed := [name for name, value in settings.items() if saved.get(name) != value]:
                raise ValueError(
                    f"{folder} holds a run with other settings ({', '.join(changed)}); "
                    "resume with the same ones, or remove it"
                )

    @property
    def numbers(self) -> list[int]:
        return list(self._manager.all_steps())

    def save(self, number: int, tree: Any) -> None:
        arrays = ocp.args.StandardSave(jax.device_get(jax.tree.leaves(tree)))
        self._manager.save(number, args=arrays, custom_metadata=self._settings)

    def restore[T](self, number: int, like: T) -> T:
        """NumPy arrays, in the structure, shapes and dtypes of `like`."""
        leaves, structure = jax.tree.flatten(jax.device_get(like))
        with self._reading(number):
            arrays = self._manager.restore(number, args=ocp.args.StandardRestore(leaves))
        return jax.tree.unflatten(structure, arrays)

    @contextlib.contextmanager
    def _reading(self, number: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, OSError) as error:
            raise ValueError(
                f"the checkpoint {self._manager.directory / str(number)} is truncated or damaged "
                f"({error!s:.100}); remove that folder, and only its work is done again"
            ) from error


def digest(tree: Any) -> str:
    """A hash of every leaf, which may be an array, a number or a string."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = np.asarray(leaf)
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(array.ravel().view(np.uint8).data)
    return total.hexdigest()
