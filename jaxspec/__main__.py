"""`python -m jaxspec`: `generate`, `train` and `doctor`."""

import argparse
import sys
from collections.abc import Sequence

from jaxspec.commands import doctor, generate, train


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m jaxspec", description="Exact speculative decoding for JAX."
    )
    subcommands = parser.add_subparsers(required=True, dest="command")
    for name, command in {"generate": generate, "train": train, "doctor": doctor}.items():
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
    sys.exit(main())
