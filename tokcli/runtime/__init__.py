"""The encoder, the decoder and the word counter run a pipeline on either backend."""
