"""Extending and pruning published tokenizers."""

import pytest
import transformers
from hard_text import hard_strings
from support import (
    CODE,
    GPT2,
    PROSE,
    hf,
    hf1_ids,
    hub_file,
    lines_of,
    read_json,
    refusal,
    run,
    shared,
    using_backend,
    write_json,
)

import tokcli

BASES = [
    GPT2,
    "FacebookAI/roberta-base",
    "qwen2.5",
    "mistral",
    "clip",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
]
TEXTS = lines_of(PROSE) + hard_strings(200)


def source_of(name):
    return hub_file(name) if "/" in name else shared(name)


def ids_of(oracle, texts, **options):
    return [encoding.ids for encoding in oracle.encode_batch(texts, **options)]


@pytest.mark.parametrize("name", BASES)
@pytest.mark.slow
def test_extend(name, tmp_path):
    corpus, path = [shared("udhr/rus.txt"), shared("udhr/amh.txt")], tmp_path / "tokenizer.json"
    result = run("train", *corpus, "--extend", source_of(name), "--add", 400, "-o", f"{tmp_path}/")
    old, new, oracle = tokcli.load(source_of(name)), tokcli.load(tmp_path), hf(path)
    assert new.vocab_size == oracle.get_vocab_size() == old.vocab_size + 400
    assert all(oracle.token_to_id(token) == id_ for token, id_ in old.vocab.items())
    pad_id = old.eos_id if old.pad_id is None else old.pad_id
    assert (new.bos_id, new.eos_id, new.pad_id, new.unk_id) == (old.bos_id, old.eos_id, pad_id, old.unk_id)
    lines = [line for file in corpus for line in lines_of(file)]
    assert new.encode_batch(TEXTS + lines) == ids_of(oracle, TEXTS + lines)
    side = "left" if name == "mistral" else "right"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS, padding=True)["input_ids"] == [
        encoding.ids for encoding in new.encode_batch_detailed(TEXTS, padding=True, padding_side=side)
    ]
    assert hf1_ids(path, lines) == new.encode_batch(lines)
    assert "tokens before and takes" in result.err

    replaced = {int(id_): ids for id_, ids in read_json(tmp_path / "id_map.json")["new_to_old"].items()}
    assert list(replaced) == list(range(old.vocab_size, new.vocab_size))
    anchor = old.encode("a", add_special_tokens=False)
    for id_, ids in replaced.items():
        assert max(ids) < old.vocab_size
        assert old.unk_id in ids or old.decode_bytes(anchor + ids) == new.decode_bytes([*anchor, id_])
        assert is_reachable(oracle, new.id_to_token(id_)), new.id_to_token(id_)


def is_reachable(oracle, token):
    """The model gives the token for its own text, once that stands at the right place in a word."""
    if token.startswith("##"):
        words = [start + token[2:] for start in "§0"]
    else:
        words = [token.removesuffix("</w>"), token + "!"]
    return any(token in [found.value for found in oracle.model.tokenize(word)] for word in words)


def test_extending_halves_the_tokens_of_held_out_russian(gpt2):
    lines = lines_of(shared("udhr/rus.txt"))
    trainer = tokcli.Trainer(extend=tokcli.load(gpt2), add=300)
    trainer.add_texts(lines[::2])
    extended, held_out = trainer.train(), " ".join(lines[1::2])
    assert len(extended.encode(held_out)) < len(tokcli.load(gpt2).encode(held_out)) / 2
    assert extended.decode(extended.encode(held_out)) == held_out
    assert len(trainer.new_to_old) == 300


def test_new_tokens_arise_in_indented_text():
    lines = ["      " + line.strip() for line in lines_of(shared("udhr/cmn_hans.txt")) * 2]
    trainer = tokcli.Trainer(extend=shared("mistral"), add=300)
    trainer.add_texts(lines)
    extended = trainer.train()
    used = {extended.id_to_token(id_) for ids in extended.encode_batch(lines) for id_ in ids}
    parents = {token for merge in extended.merges for token in merge}
    assert set(map(extended.id_to_token, trainer.new_to_old)) <= used | parents


@pytest.mark.parametrize("name", [GPT2, "google-t5/t5-small"])
def test_extending_can_add_special_tokens(name, tmp_path):
    run(
        "train",
        PROSE,
        "--extend",
        source_of(name),
        "--add",
        10,
        "--special",
        "<a>",
        "--pad-token",
        "<b>",
        "-o",
        tmp_path,
    )
    size, auto = tokcli.load(source_of(name)).vocab_size, transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (auto.encode("<a>")[0], auto.pad_token_id, len(auto)) == (size, size + 1, size + 10)
    assert len(read_json(tmp_path / "id_map.json")["new_to_old"]) == 10


@pytest.mark.parametrize("flags", [["--like"], ["--add", 5, "--extend"], ["--vocab-size", 400, "--prune"]])
def test_a_base_with_unsound_ids_is_refused(flags, trained, tmp_path):
    document = read_json(trained)
    inserting = document | {"post_processor": {"type": "BertProcessing", "sep": ["x", 9999], "cls": ["<s>", 1]}}
    assert "id 9999" in refusal("train", PROSE, *flags, write_json(tmp_path / "a.json", inserting), cwd=tmp_path)
    document["model"]["vocab"]["zzzz"] = 300
    assert "id 300 to both" in refusal("train", PROSE, *flags, write_json(tmp_path / "a.json", document), cwd=tmp_path)


def test_added_tokens_after_the_vocabulary_keep_their_ids(trained, tmp_path):
    document = read_json(trained)
    document["added_tokens"] += [
        document["added_tokens"][0] | {"id": 600 + n, "content": c} for n, c in enumerate(["[CLS]", "  "])
    ]
    base = write_json(tmp_path / "base.json", document)
    run("train", PROSE, "--extend", base, "--add", 2, "-o", tmp_path / "new.json")
    assert hf(tmp_path / "new.json").encode("[CLS]  ").ids == [600, 601]
    assert list(read_json(tmp_path / "new.id_map.json")["new_to_old"]) == ["602", "603"]


@pytest.mark.parametrize("name", BASES)
@pytest.mark.quick_cases(2)
def test_prune(name, tmp_path):
    corpus, path = shared("udhr/eng.txt"), tmp_path / "small.json"
    run("train", corpus, "--prune", source_of(name), "--vocab-size", 6000, "-o", path)
    old, new = tokcli.load(source_of(name)), tokcli.load(path)
    new_ids = {int(old_id): id_ for old_id, id_ in read_json(tmp_path / "small.id_map.json")["old_to_new"].items()}
    assert list(new_ids.values()) == list(range(6000)) == sorted(hf(path).get_vocab().values())
    assert all(new.id_to_token(id_) == old.id_to_token(old_id) for old_id, id_ in new_ids.items())
    # There is room for all that the corpus uses and for its ancestors, so its split must not change.
    lines = lines_of(corpus)
    assert new.encode_batch(lines) == [[new_ids[id_] for id_ in ids] for ids in old.encode_batch(lines)]
    assert new.encode_batch(TEXTS) == ids_of(hf(path), TEXTS)
    assert hf1_ids(path, lines) == new.encode_batch(lines)
    if name in ("qwen2.5", "mistral", GPT2):
        assert new.decode_batch(new.encode_batch(TEXTS)) == old.decode_batch(old.encode_batch(TEXTS))


@pytest.mark.parametrize("recipe", [{}, {"preset": "llama"}, {"preset": "bert"}, {"preset": "t5"}], ids=str)
def test_a_tight_budget_gives_the_same_result_on_both_backends(recipe):
    first = tokcli.Trainer(vocab_size=900, min_frequency=1, **recipe)
    first.add_file(PROSE)
    base = first.train()

    def adapted(**options):
        trainer = tokcli.Trainer(**options)
        trainer.add_file(CODE)
        return trainer.train().vocab, trainer.new_to_old, trainer.old_to_new

    for options, size in (({"extend": base, "add": 30}, 930), ({"prune": base, "vocab_size": 720}, 720)):
        result = adapted(**options)
        assert len(result[0]) == size
        with using_backend("python"):
            assert adapted(**options) == result


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--extend BASE", "--add"),
        ("--extend BASE --add 5 --lowercase", "--lowercase"),
        ("--extend BASE --vocab-size 500", "from 601"),
        ("--prune BASE --vocab-size 100", "261 or more"),
        ("--prune BASE --vocab-size 700", "only 600"),
        ("--prune BASE --vocab-size 400 --min-frequency 0", "--min-frequency"),
        ("--prune BASE --like BASE", "choose one"),
        ("--extend BASE --add 5 --pad-token !", "ordinary token"),
        ("--prune BASE --vocab-size 400 --pad-token <new>", "not in the vocabulary"),
        ("--extend= --vocab-size 700", "empty"),
        ("--like BASE --preset gpt2", "--preset"),
    ],
)
def test_what_cannot_be_done_is_refused(options, named, trained, tmp_path):
    arguments = [trained if word == "BASE" else word for word in options.split()]
    assert named in refusal("train", PROSE, *arguments, cwd=tmp_path, status=2)
