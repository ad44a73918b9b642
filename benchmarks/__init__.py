"""Benchmarks. Run one with `python -m benchmarks.NAME`."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
