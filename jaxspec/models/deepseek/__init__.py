"""DeepSeek-V4, for one sequence. Attributes are mostly named as in transformers."""
