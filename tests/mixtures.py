"""Corpora whose documents say where they come from, for the tests of mixing."""

import random

from support import PROSE, write_jsonl

WORDS = [word for word in PROSE.read_text(encoding="utf-8").split() if word.isascii() and word.isalpha()]


def documents(tag, count, lengths=(1, 5, 20, 60)):
    rng = random.Random(tag)
    return [f"{tag}{number} " + " ".join(rng.choices(WORDS, k=rng.choice(lengths))) for number in range(count)]


def write_source(path, texts, field="text"):
    return write_jsonl(path, [{field: text} for text in texts])


def number_of(text):
    return int(text.split()[0][1:])


def files_in(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in sorted(directory.rglob("*")) if path.is_file()
    }
