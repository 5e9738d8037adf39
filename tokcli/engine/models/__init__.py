"""One word in, tokens out."""
