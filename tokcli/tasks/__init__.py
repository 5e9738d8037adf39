"""A task is the work that a job does on one block. Any executor can run it."""
