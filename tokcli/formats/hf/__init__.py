"""Hugging Face's files: tokenizer.json, its config, bare vocabularies and merges, and the Hub."""
