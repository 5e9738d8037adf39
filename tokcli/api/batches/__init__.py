"""Batches for a training loop: one order of rows for an epoch, in which ranks and workers take turns."""
