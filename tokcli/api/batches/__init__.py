"""These batches are tokenized while a model trains."""
