"""The subcommands of `python -m jaxspec`."""
