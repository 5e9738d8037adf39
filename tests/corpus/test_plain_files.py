"""A large plain file is read by many threads at once, with the same result as a pipe's."""

import hashlib
import json
import random

import pytest
from hard_text import hard_strings
from support import PROSE, call, read_json

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.plain_files import PlainFile
from tokcli.corpus.reader import open_sources, read
from tokcli.errors import InputError
from tokcli.formats.loading import load_pipeline
from tokcli.pipeline.safe_boundaries import find_boundary
from tokcli.runtime.encoder import EncoderPlan


def tasks(path, before_cache=(), *, in_any_blocks=True, **settings):
    options = ReadOptions(**settings)
    sources = open_sources([str(path)], [], options)
    return list(
        read(
            sources,
            options,
            lambda data: find_boundary(before_cache, data, errors="strict"),
            in_any_blocks=in_any_blocks,
        )
    )


def documents(found):
    texts = []
    for batch in (task() for task in found):
        parts = list(batch.documents.texts())
        texts += [texts.pop() + parts[0], *parts[1:]] if batch.documents.resumes else parts
    return texts


@pytest.mark.parametrize("seed", range(12))
def test_the_same_documents_as_in_turn(seed, trained, tmp_path):
    rng, before_cache = random.Random(seed), EncoderPlan(load_pipeline(str(trained))).stages.before_cache
    lines = [text.replace("\r", "") * rng.choice([1] * 30 + [40]) for text in hard_strings(200)]
    path = tmp_path / ("a.jsonl" if seed % 3 == 0 else "a.txt")
    text = rng.choice(["\n", "\r\n"]).join(json.dumps({"text": line}) if seed % 3 == 0 else line for line in lines)
    path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-8-sig", "utf-16"])))
    settings = {"unit": "file" if seed % 3 == 1 else "line", "block_size": rng.choice([200, 900])}
    assert documents(tasks(path, before_cache, **settings)) == documents(
        tasks(path, before_cache, in_any_blocks=False, **settings)
    )


@pytest.mark.parametrize(("name", "bad"), [("a.txt", b"\xff"), ("a.jsonl", b"\xff"), ("a.jsonl", b"{")])
def test_an_error_names_the_line_of_the_whole_file(name, bad, tmp_path, monkeypatch):
    line, reads = b'{"text": "fine"}\n', []
    (tmp_path / name).write_bytes(line * 700 + bad + line * 100)
    found = tasks(tmp_path / name, block_size=300)
    monkeypatch.setattr(PlainFile, "read", lambda *place, real=PlainFile.read: reads.append(place) or real(*place))
    assert found[20]().place(1).endswith(f"line {20 * (300 // len(line)) + 2}")
    assert len(reads) == 2  # its own bytes, and for the place those before
    with pytest.raises(InputError, match=f"line 701, byte {700 * len(line)}:"):
        documents(found)


def test_a_file_that_shrinks_is_reported(tmp_path):
    (tmp_path / "a.txt").write_text("a line\n" * 1000)
    found = tasks(tmp_path / "a.txt", block_size=300)
    (tmp_path / "a.txt").write_text("a line\n")
    with pytest.raises(InputError, match="shorter"):
        documents(found)


def test_the_checksum_is_the_same_beside_the_writer(trained, tmp_path):
    (tmp_path / "a.txt").write_bytes(PROSE.read_bytes() * 900)
    call("encode", tmp_path / "a.txt", "-t", trained, "-j", 4, "-o", tmp_path / "a.bin")
    (stored,) = read_json(tmp_path / "a.bin.manifest.json")["shards"][0]["files"]
    assert stored["sha256"] == hashlib.sha256((tmp_path / "a.bin").read_bytes()).hexdigest()
