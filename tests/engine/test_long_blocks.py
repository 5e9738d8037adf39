"""The kernels take a long block in windows, and a long word in stretches. Neither may show in the result."""

import random
import subprocess
import sys
from collections import Counter

import pytest
import sentencepiece
from hard_text import hard_string
from support import CODE, PROSE, hf, hub_file

import tokcli
from tokcli.engine.counter import CounterPlan, WordCounter
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.pipeline.stages import divide
from tokcli.formats.loading import load_pipeline


def long_texts():
    """One text is mostly ASCII and one is not, since they take different paths. Some words exceed a window."""
    rng = random.Random(0)
    words = (PROSE.read_text() + CODE.read_text()).encode("ascii", "ignore").decode().split(" ")
    plain = [" ".join(rng.choices(words, k=9000)) for _ in range(3)]
    hard = [hard_string(rng, longest=40_000) for _ in range(3)]
    return [f"{a}{'x' * 70_000}{b}{' ' * 33_000}{c}" for a, b, c in (plain, hard)]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_a_long_block_has_the_ids_of_hf(name):
    path, texts = hub_file(name), long_texts()
    texts += texts[0].split("\n")
    assert tokcli.load(path).encode_batch(texts) == [encoding.ids for encoding in hf(path).encode_batch(texts)]


def test_a_long_block_is_counted_as_python_counts_it(trained):
    stages = divide(load_pipeline(str(trained)).steps, None)
    for text in long_texts():
        counter = WordCounter(CounterPlan(stages))
        counter.count(Documents.of([text.encode()]))
        words = Counter(word.text.encode() for word in stages.words(text) if word.token_id is None)
        assert dict(counter.table.items()) == words


def test_a_long_text_has_the_ids_of_sentencepiece():
    """The sum of scores passes 100,000 many times here, and runs of unknown characters are longer than a stretch."""
    path = hub_file("google-t5/t5-small", "spiece.model")
    ours, oracle = tokcli.load(path), sentencepiece.SentencePieceProcessor(model_file=str(path))
    for text in (*long_texts(), "a " + "猫" * 5000 + " b" * 3000):
        assert ours.encode(text, add_special_tokens=False) == oracle.encode(text)


_KEPT_MEMORY = """
import mmap, sys
from tokcli.formats.loading import load_pipeline
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.counter import CounterPlan, WordCounter
from tokcli.engine.encoder import EncoderPlan

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

plan = EncoderPlan(load_pipeline(sys.argv[1]))
encoder, counter = plan.new_encoder(), WordCounter(CounterPlan(plan.stages)).for_thread()
line = "猫 and  dog, 12\\n".encode()
small, huge = Documents.of([line * 40_000]), Documents.of([line * 2_000_000])
sizes = []
for documents in (small, huge):
    encoder.encode(documents)
    counter.count(*documents[:4], 1)
    sizes.append(resident())
print(sizes[1] - sizes[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_room_for_a_huge_document_is_given_back(trained):
    """The document has 34 MB, and each kernel takes several times that for it."""
    kept = subprocess.run([sys.executable, "-c", _KEPT_MEMORY, trained], stdout=subprocess.PIPE, check=True).stdout
    assert int(kept) < 4_000_000
