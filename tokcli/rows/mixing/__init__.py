"""Sampling, repeating, interleaving and shuffling encoded documents, through temporary files and in fixed memory.

    blocks ─► numbering ─► log ─► quotas ─► copies with keys ─► sorter ─► blocks

Every choice is a function of the seed and a document's number, so none depends on threads, blocks or machines.
A plain shuffle needs no quotas, and goes from the numbering straight to the sorter.
"""
