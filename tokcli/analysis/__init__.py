"""What is measured about tokenizers, as plain data."""
