"""The tokenizer classes of transformers, which say how the files of a model directory are run."""
