"""Qwen3.5, a hybrid of Gated DeltaNet and attention, and its MTP head."""
