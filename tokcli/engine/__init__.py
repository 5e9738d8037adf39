"""Text to ids and back: the models, the pipeline around them, and the compiled kernels that run both."""
