"""Text files as people save them."""

from pathlib import Path


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines of a UTF-8 file of prompts that are not blank, without the spaces around them."""
    try:
        # `splitlines` would also split at U+2028 and form feeds, which a prompt may hold.
        lines = path.expanduser().read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} must be UTF-8 text; in line {number}, {error}") from None
    if not (found := [(i, line.strip()) for i, line in enumerate(lines, 1) if line.strip()]):
        raise ValueError(f"{path} must have at least one prompt; got none")
    return found
