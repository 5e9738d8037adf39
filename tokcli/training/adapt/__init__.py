"""These modules extend, prune and edit an existing tokenizer."""
