"""The stand-in gives tiktoken's own results."""

import pickle
import random
from functools import cache, partial

import pytest
import tiktoken
from hard_text import hard_strings
from random_calls import outcome, plain, switched
from support import GPT2, hub_file, read_json
from tiktoken_ext.openai_public import r50k_pat_str

import tokcli
from tokcli.engine.pipeline.presets import GPT4O_PATTERN
from tokcli.engine.text.byte_alphabet import unspell

SPECIALS = {"<|endoftext|>": 50256, "<|é|>": 50300}


@cache
def original(pattern):
    vocab = read_json(hub_file(GPT2))["model"]["vocab"]
    ranks = {unspell(token): id_ for token, id_ in vocab.items() if token not in SPECIALS}
    return tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=SPECIALS)


@pytest.mark.parametrize("pattern", [r50k_pat_str, GPT4O_PATTERN, r"\p{L}+"], ids=["r50k", "o200k", "with gaps"])
@pytest.mark.filterwarnings("ignore:as in tiktoken, text that the pattern misses")
@pytest.mark.quick_cases(1)
def test_random_calls(pattern):
    theirs, rng = original(pattern), random.Random(0)
    ours = pickle.loads(pickle.dumps(tokcli.for_tiktoken(theirs)))
    assert isinstance(ours, tiktoken.Encoding)
    assert type(ours._core_bpe) is not type(theirs._core_bpe)
    parts = [*hard_strings(300, seed=3), *[*SPECIALS, "\ud83d\udc4d", "\ud83d", " a"] * 15]
    sets = ["all", set(), {"<|é|>"}, {"<|endoftext|>", "a"}]
    ours.decode(list(range(5000)))  # From here on, the kernels decode.
    for _ in range(300):
        texts = ["".join(rng.choices(parts, k=rng.randint(0, 3))) for _ in range(3)]
        rows = [rng.choices([*range(0, 50257, 50), 50256, 50300, 50299], k=rng.randint(0, 9)) for _ in range(3)]
        specials = {"allowed_special": rng.choice(sets), "disallowed_special": rng.choice([*sets, ()])}
        errors = {"errors": rng.choice(["replace", "strict", "ignore"])}
        threads = {"num_threads": rng.choice([1, 2, 2, None, None, 0])}
        calls = [
            *((name, texts[0], specials) for name in ("encode", "encode_to_numpy")),
            *((name, rows[0], {}) for name in ("decode_bytes", "decode_tokens_bytes", "decode_with_offsets")),
            ("encode_ordinary", texts[0], {}),
            ("encode_single_token", texts[0], {}),
            ("encode_batch", texts, specials | threads),
            ("encode_ordinary_batch", texts, threads),
            ("decode", rows[0], errors),
            ("decode_batch", rows, errors | threads),
            ("decode_bytes_batch", rows, {}),
        ]
        for name, value, options in calls:
            found, expected = (outcome(partial(getattr(one, name), value, **options)) for one in (ours, theirs))
            with switched():
                under_switch = outcome(partial(getattr(theirs, name), value, **options))
            assert plain(found) == plain(under_switch) == plain(expected), (name, value, options)
    found, expected = (one.encode_with_unstable("hello fanta") for one in (ours, theirs))
    assert (found[0], sorted(found[1])) == (expected[0], sorted(expected[1]))  # tiktoken gives a set in any order
    assert (ours.n_vocab, ours.eot_token, ours.name) == (50301, 50256, "test")


def test_what_cannot_run_exactly_stays_with_a_warning():
    partial_bytes = tiktoken.Encoding("few", pat_str=".", mergeable_ranks={b"a": 0}, special_tokens={})
    with pytest.warns(tokcli.TokcliWarning, match="stays on tiktoken's own engine"):
        assert tokcli.for_tiktoken(partial_bytes).encode("aa") == [0, 0]


def test_names(monkeypatch):
    tiktoken.list_encoding_names()
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "o200k_base", original(GPT4O_PATTERN))
    assert tokcli.for_tiktoken("o200k_base").encode("Hello") == tokcli.for_tiktoken("gpt-4o").encode("Hello") == [15496]
    with pytest.raises(tokcli.UsageError, match="choose one of gpt2"):
        tokcli.for_tiktoken("o2000k")
