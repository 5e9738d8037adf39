"""The merge codes of subword-nmt and fastBPE, and the dictionaries of fairseq."""
