"""The convert job writes a tokenizer in another format, or joins the slices of a dataset."""
