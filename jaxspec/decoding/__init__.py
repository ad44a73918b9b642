"""The step of one sequence. Knows models only by `jaxspec.protocols`."""
