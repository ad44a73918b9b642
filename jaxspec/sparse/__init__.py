"""DeepSeek's sparse attention: the FP8 indexer that picks keys, and attention over them."""
