"""Batches of sequences: the scheduler, the pools and slots, and `generate`."""
