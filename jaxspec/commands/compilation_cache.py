"""JAX's persistent compilation cache, which the command turns on. The library never does."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

_UNREADABLE = "Error reading persistent compilation cache entry for '(.+?)':"


def keep_compiled_programs() -> None:
    """Does nothing if the user has chosen a cache already."""
    if jax.config.jax_compilation_cache_dir is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxspec"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        _replace_damaged_entries(folder)


def _replace_damaged_entries(folder: Path) -> None:
    """A run that is killed as it writes leaves an entry truncated, and JAX never overwrites one.

    JAX warns of it before it compiles the program again, so deleting it then makes room.
    """
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *details: Any, **options: Any) -> None:
        found = re.match(_UNREADABLE, str(message))
        if not (found and _delete_entries(folder, program=found[1])):
            show(message, *details, **options)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = delete_or_show


def _delete_entries(folder: Path, program: str) -> bool:
    """The warning names the program and not its key, so every shape's entry goes."""
    try:
        entries = [path for path in folder.iterdir() if path.name.startswith(f"{program}-")]
        for path in entries:
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)
