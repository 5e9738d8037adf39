"""The train job counts words and learns a tokenizer from them."""
