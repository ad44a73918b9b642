"""`python -m jaxspec`: `generate`, `eval`, `train` and `doctor`."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence

from jaxspec.commands import doctor, evaluate, generate, train
from jaxspec.commands.compilation_cache import keep_compiled_programs


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m jaxspec", description="Exact speculative decoding for JAX."
    )
    subcommands = parser.add_subparsers(required=True, dest="command")
    commands = {"generate": generate, "eval": evaluate, "train": train, "doctor": doctor}
    for name, command in commands.items():
        subparser = subcommands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError) as error:
        print(f"jaxspec: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    # Imports and tracing make many objects that live on, which each full collection would scan.
    gc.set_threshold(200_000, 50, 100)
    # JAX would leave a quarter of a GPU unused, where the KV cache could be.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.94")
    keep_compiled_programs()
    sys.exit(main())
