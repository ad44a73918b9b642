"""Pallas kernels, each written for one sequence, and their launch sizes."""
