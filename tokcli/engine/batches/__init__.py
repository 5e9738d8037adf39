"""Batches that are tokenized while a model trains."""
