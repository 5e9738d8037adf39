"""The work behind the Tokenizer's methods and the stand-ins, on text and ids that are in memory."""
