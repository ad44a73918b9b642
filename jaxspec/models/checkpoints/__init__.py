"""Reading a checkpoint's files: its config, tensors and tokenizer."""
