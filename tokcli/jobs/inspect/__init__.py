"""The inspect job describes tokenizers and measures them on text."""
