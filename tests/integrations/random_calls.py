"""Seeded random calls of a transformers tokenizer and of its stand-in, which must give the same results.

As a script, it runs them with the transformers that stands first on the path: `random_calls.py DIRECTORY COUNT NAME...`
"""

import contextlib
import pickle
import random
import sys
import warnings
from functools import partial

COLUMNS = ("ids", "tokens", "offsets", "word_ids", "sequence_ids", "type_ids", "attention_mask", "special_tokens_mask")
LOOKUPS = ("char_to_token", "char_to_word", "token_to_chars", "token_to_word", "word_to_tokens", "word_to_chars")
FLAGS = ("token_type_ids", "attention_mask", "overflowing_tokens", "special_tokens_mask", "offsets_mapping", "length")


@contextlib.contextmanager
def switched(is_on=True):
    import tokcli

    try:
        if is_on:
            tokcli.patch()
        yield
    finally:
        tokcli.unpatch()


def is_ours(batch):
    return type(batch.encodings).__name__ == "RowEncodings"


def random_call(rng, new_text):
    is_split, size = rng.random() < 0.2, rng.choice([None, 1, 3])

    def side():
        texts = [[new_text() for _ in range(rng.randint(1, 3))] if is_split else new_text() for _ in range(size or 1)]
        return texts if size else texts[0]

    choices = {
        "add_special_tokens": [False],
        "padding": [True, "max_length", "longest", False],
        "truncation": [True, True, "only_first", "only_second", False],
        "max_length": [rng.randint(0, 8), rng.randint(8, 40), 16, 24],
        "stride": [0, 1, 4],
        "pad_to_multiple_of": [None, 8],
        "padding_side": ["left", "right"],
        "return_tensors": ["np", None],
        "split_special_tokens": [True, False, False],
        **{f"return_{flag}": [True, True, False] for flag in FLAGS},
    }
    options = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.45}
    texts = [side(), side()] if rng.random() < 0.4 else [side()]
    return texts, options | {"is_split_into_words": is_split}


def described(encoding):
    looked_up = [getattr(encoding, name)(at) for name in LOOKUPS for at in (0, 1, 4)]
    windows = [[getattr(window, name) for name in COLUMNS] for window in encoding.overflowing]
    return looked_up, windows


def outcome(function):
    try:
        return function()
    except BaseException as error:  # tokenizers panics on some odd calls
        if isinstance(error, KeyboardInterrupt):
            raise
        return type(error).__name__, str(error)


def results_of(tokenizer, texts, options):
    options = {name: value for name, value in options.items() if value or name != "is_split_into_words"}
    for _ in range(2):  # The stand-in has a shorter way for a call that repeats the options of the one before.
        batch = tokenizer(*texts, **options)
    data = [(key, type(value), str(getattr(value, "dtype", "")), plain(value)) for key, value in batch.items()]
    rows = range(len(batch["length"]) if "length" in batch else 1)
    by_method = [(batch.tokens(row), batch.word_ids(row), batch.sequence_ids(row)) for row in rows]
    columns = {name: [getattr(one, name) for one in batch.encodings] for name in COLUMNS}
    copied = pickle.loads(pickle.dumps(batch)).encodings[0]
    decoded = [tokenizer.decode(ids, skip_special_tokens=skips) for ids in columns["ids"] for skips in (True, False)]
    settings = tokenizer.backend_tokenizer.truncation, tokenizer.backend_tokenizer.padding
    if isinstance(text := texts[0], str):
        ids = tokenizer.encode(text, add_special_tokens=len(text) % 2 == 0)
        by_method += ids, tokenizer.backend_tokenizer.padding, tokenizer.convert_ids_to_tokens(ids)
        by_method += tokenizer.tokenize(text)
    others = {
        "methods": by_method,
        "first": described(batch.encodings[0]),
        "pickled": (type(copied), copied.offsets, copied.sequence_ids),
    }
    return {"data": data, "sequences": batch.n_sequences, **columns, **others, "decoded": decoded, "settings": settings}


def plain(value):
    return (
        [plain(item) for item in value]
        if getattr(value, "dtype", None) == "O"
        else getattr(value, "tolist", lambda: value)()
    )


def compare(original, stand_in, new_text, seed, count):
    """Make `count` calls of both, and return how many of them gave a result and not an error.

    If the second is no stand-in, it is called under the switch.
    """
    rng, succeeded = random.Random(seed), 0
    for _ in range(count):
        texts, options = random_call(rng, new_text)
        original.truncation_side = stand_in.truncation_side = rng.choice(["right", "right", "left"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = outcome(partial(results_of, original, texts, options))
            with switched(type(stand_in) is type(original)):
                found = outcome(partial(results_of, stand_in, texts, options))
        if isinstance(expected, dict) and isinstance(found, dict):
            succeeded += 1
            for key, value in expected.items():
                assert found[key] == value, (key, texts, options, found[key], value)
        elif expected[0] != "PanicException" if isinstance(expected, tuple) else True:
            assert found == expected, (texts, options, found, expected)
    return succeeded


def compare_model(name, count):
    import transformers
    from hard_text import hard_strings

    import tokcli

    original = transformers.AutoTokenizer.from_pretrained(name)
    if original.pad_token is None:
        original.pad_token = original.eos_token
    with warnings.catch_warnings():
        warnings.simplefilter("error", tokcli.TokcliWarning)
        stand_in = tokcli.for_transformers(original)
    rng = random.Random(0)
    texts = [*hard_strings(200, seed=2), *["The quick brown fox, they said.", " of  it", ""] * 30]
    texts += [f"a {token} b{token}" for token in original.all_special_tokens[:5]] * 4
    stand_in.decode(list(range(1000)) * 5)  # From here on, the kernels decode.
    assert compare(original, stand_in, lambda: rng.choice(texts), 0, count) > count // 2
    stand_in = pickle.loads(pickle.dumps(stand_in))
    original = pickle.loads(pickle.dumps(original))
    for tokenizer in (original, stand_in):
        tokenizer.add_tokens(["brown fox", "Said"])
        tokenizer.add_special_tokens({"mask_token": "<quick>"})
    assert compare(original, stand_in, lambda: rng.choice(texts), 1, count // 4) > count // 10
    plain_twin, original = (pickle.loads(pickle.dumps(original)) for _ in range(2))
    with switched():
        assert is_ours(plain_twin("a"))
        plain_twin.decode(list(range(1000)) * 5)
    assert not is_ours(plain_twin("a"))
    assert compare(original, plain_twin, lambda: rng.choice(texts), 2, count // 4) > count // 10


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], __file__.rsplit("/", 2)[0]]
    for model in sys.argv[3:]:
        compare_model(model, int(sys.argv[2]))
    print(sys.modules["transformers"].__version__)
