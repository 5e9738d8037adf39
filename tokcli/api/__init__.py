"""What Python users hold: the Tokenizer, the Trainer, the jobs as functions, the batches and the stand-ins."""
