"""The encode job turns a corpus into files of ids."""
