"""The built-in drafters, which know models only by the protocols."""
