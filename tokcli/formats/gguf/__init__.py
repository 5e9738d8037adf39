"""llama.cpp's GGUF files, which hold a tokenizer in their metadata."""
