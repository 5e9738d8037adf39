"""A large plain file is read by many threads at once, with the same result as a pipe's."""

import hashlib
import json
import random

import pytest
from hard_text import hard_strings
from in_memory import texts_in
from support import PROSE, call, read_json

from tokcli.core.errors import InputError
from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.engine.encoder import EncoderPlan
from tokcli.formats.loading import load_pipeline
from tokcli.rows.tasks import safe_boundaries


def places(path, **settings):
    return list(Reader(ReadOptions(**settings)).places([Source.of_file(str(path))]))


@pytest.mark.parametrize("seed", range(12))
def test_the_same_documents_as_in_turn(seed, trained, tmp_path):
    rng, plan = random.Random(seed), EncoderPlan(load_pipeline(str(trained)))
    lines = [text.replace("\r", "") * rng.choice([1] * 30 + [40]) for text in hard_strings(200)]
    path = tmp_path / ("a.jsonl" if seed % 3 == 0 else "a.txt")
    text = rng.choice(["\n", "\r\n"]).join(json.dumps({"text": line}) if seed % 3 == 0 else line for line in lines)
    path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-8-sig", "utf-16"])))
    settings = {"unit": "file" if seed % 3 == 1 else "line", "block_size": rng.choice([200, 900])}
    reader, source = Reader(ReadOptions(**settings), safe_boundaries([plan], "strict")), Source.of_file(str(path))
    assert texts_in(blocks_in(reader.places([source]))) == texts_in(reader.blocks(source))


@pytest.mark.parametrize(("name", "bad"), [("a.txt", b"\xff"), ("a.jsonl", b"\xff"), ("a.jsonl", b"{")])
def test_an_error_names_the_line_of_the_whole_file(name, bad, tmp_path):
    line = b'{"text": "fine"}\n'
    (tmp_path / name).write_bytes(line * 700 + bad + line * 100)
    found = places(tmp_path / name, block_size=300)
    (block,) = found[20]
    assert str(block.parse().locate(1)).endswith(f"line {block.offset // len(line) + 2}")
    with pytest.raises(InputError, match=f"line 701, byte {700 * len(line)}:"):
        texts_in(blocks_in(found))


def test_a_file_that_shrinks_is_reported(tmp_path):
    (tmp_path / "a.txt").write_text("a line\n" * 1000)
    found = places(tmp_path / "a.txt", block_size=300)
    (tmp_path / "a.txt").write_text("a line\n")
    with pytest.raises(InputError, match="shorter"):
        texts_in(blocks_in(found))


def test_the_checksum_is_the_same_beside_the_writer(trained, tmp_path):
    (tmp_path / "a.txt").write_bytes(PROSE.read_bytes() * 900)
    call("encode", tmp_path / "a.txt", "-t", trained, "-j", 4, "--checksum", "sha256", "-o", tmp_path / "a.bin")
    (stored,) = read_json(tmp_path / "a.bin.manifest.json")["shards"][0]["files"]
    assert stored["sha256"] == hashlib.sha256((tmp_path / "a.bin").read_bytes()).hexdigest()
