"""What train takes for a document, and saved counts that hold each part of a corpus once."""

import gzip
import io
import random
import shutil

import pytest
import tokenizers
from support import PROSE, call, hf, lines_of, read_json, run, write_json, write_jsonl

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.engine.pipeline.presets import DEFAULTS, PRESETS


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """It has blank lines and indentation, and lies in the working directory."""
    monkeypatch.chdir(tmp_path)
    rng, lines = random.Random(0), lines_of(PROSE)
    text = "".join(rng.choice(lines).strip() + rng.choice(["\n", "\n\n", "\n\n    "]) for _ in range(3000))
    (tmp_path / "corpus.txt").write_text(text, encoding="utf-8")
    return tmp_path / "corpus.txt"


def merges(*arguments):
    call("train", *arguments, "--vocab-size", 600, "--strict", "-o", "out.json")
    return tokcli.load("out.json").merges


def has_blank_line(found):
    return any("ĊĊ" in left + right for left, right in found)


@pytest.mark.parametrize("recipe", [[], *(["--preset", name] for name in ("gpt2", "gpt4", "qwen2"))], ids=str)
def test_byte_level_recipes_learn_what_tokenizers_learns_from_the_whole_text(recipe, corpus, monkeypatch):
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "20000")
    LIMITS.record = 100_000  # The file is never held whole.
    found = merges(corpus, *recipe)
    document = read_json(corpus.with_name("out.json"))
    empty = {"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}
    oracle = hf(write_json(corpus.with_name("hf.json"), document | empty))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        min_frequency=2,
        special_tokens=[token["content"] for token in document["added_tokens"]],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    oracle.train_from_iterator([corpus.read_text(encoding="utf-8")], trainer)
    oracle.save("hf.json")
    assert document["model"] == read_json(corpus.with_name("hf.json"))["model"]
    assert has_blank_line(found)
    assert not has_blank_line(merges(corpus, *recipe, "--unit", "line"))


def test_every_way_in_takes_the_file_whole(corpus):
    expected = merges(corpus, "--unit", "file")
    corpus.with_name("packed.txt.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    assert merges("packed.txt.gz") == merges(corpus, "--weight", "corpus.txt=2", "--min-frequency", 4) == expected
    assert merges(corpus, "--max-words", 100_000) == expected
    assert merges(corpus, "--budget", f"corpus.txt={corpus.stat().st_size / 1000}kB") == expected
    run("train", "--vocab-size", 600, "--strict", stdin=corpus.read_bytes())
    assert tokcli.load("tokenizer.json").merges == expected
    for key, found in (('errors = "replace"', expected), ('unit = "line"', merges(corpus, "--unit", "line"))):
        corpus.with_name("job.toml").write_text(f'[[source]]\npath = "corpus.txt"\n{key}\n')
        assert merges("--config", "job.toml") == found
    by_file, by_stream = (tokcli.Trainer(vocab_size=600) for _ in range(2))
    by_file.add_file(corpus)
    by_stream.add_stream(io.BytesIO(corpus.read_bytes()))
    assert by_file.train().merges == by_stream.train().merges == expected


def test_other_recipes_keep_to_lines(corpus):
    flags = (corpus, "--model", "unigram", "-o", "-")
    assert (
        call("train", *flags).out
        == call("train", *flags, "--unit", "line").out
        != call("train", *flags, "--unit", "file").out
    )


def test_a_split_with_no_safe_boundary_keeps_to_lines(corpus, monkeypatch):
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "20000")
    LIMITS.record = 100_000
    pattern = ("--pattern", r"[\s\S]{1,5}")  # Each word's start depends on all that came before.
    assert merges(corpus, *pattern) == merges(corpus, *pattern, "--unit", "line")


def test_extending_and_pruning_see_blank_lines(corpus):
    call("train", corpus, "--unit", "line", "--vocab-size", 500, "-o", "lines.json")
    assert has_blank_line(merges(corpus, "--extend", "lines.json"))
    call("train", corpus, "--vocab-size", 900, "-o", "whole.json")
    assert has_blank_line(merges(corpus, "--prune", "whole.json"))


def test_a_budget_samples_passages_for_any_blocks(corpus, monkeypatch):
    flags = (corpus, "--budget", "corpus.txt=30kB")
    expected = merges(*flags, "-j", 1, "--summary", "summary.json")
    assert has_blank_line(expected)
    assert 30_000 <= read_json(corpus.with_name("summary.json"))["bytes"] < 31_100
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "777")
    assert merges(*flags, "-j", 3) == expected != merges(*flags, "--seed", 1)


@pytest.mark.parametrize("text", ["one two ", "猫が好き"])
def test_a_budget_samples_a_file_with_no_lines(text, corpus):
    corpus.write_text(text * 20_000, encoding="utf-8")
    merges(corpus, "--budget", "corpus.txt=10kB", "--summary", "summary.json")
    assert 10_000 <= read_json(corpus.with_name("summary.json"))["bytes"] < 11_100


def test_slices_share_one_file_and_each_counts_once(corpus):
    size = corpus.stat().st_size
    for number in range(3):
        call("train", corpus, "--slice", f"{number}/3", "--save-counts", number, "--summary", "summary.json")
        assert size / 5 < read_json(corpus.with_name("summary.json"))["bytes"] < size / 2
    assert merges(0, 1, 2) == merges(corpus)
    shutil.copy("1", "copy")
    call("train", corpus, "--slice", "0/1", "--save-counts", "all")
    for names, problem in (
        ("0 2", "lack 1 slice, such as 1/3"),
        ("0 1 2 copy", "slice 1/3 more than once"),
        ("0 1 2 all", "cut in 3 and in 1"),
    ):
        assert problem in call("train", *names.split(), "-o", "bad.json", status=1).err
        assert not corpus.with_name("bad.json").exists()
        assert problem in call("train", *names.split(), "--allow-lossy", "-o", "lossy.json").err


def test_the_trainer_checks_counts_too(corpus):
    call("train", corpus, "--slice", "0/2", "--save-counts", "half")
    call("train", corpus, "--save-counts", "whole")
    trainer = tokcli.Trainer()
    trainer.add_file("half")
    with pytest.raises(tokcli.InputError, match="lack 1 slice"):
        trainer.train()
    trainer.add_file("whole")
    with pytest.raises(tokcli.InputError, match="hold the same counts"):
        trainer.add_file(shutil.copy("whole", "copy"))
    trainer = tokcli.Trainer(vocab_size=300, allow_lossy=True)
    trainer.add_file("half")
    with pytest.warns(tokcli.TokcliWarning, match="lack 1 slice"):
        assert trainer.train().vocab_size == 300


def test_the_size_is_that_of_the_text(trained, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "one two", "unused": "x" * 500}] * 100)
    for flags in ([], ["--dictionary-for", trained]):
        call("train", path, *flags, "-o", tmp_path / "out.json", "--summary", tmp_path / "summary.json")
        assert read_json(tmp_path / "summary.json")["bytes"] == 700


def test_text_like_a_special_token_is_a_note(corpus):
    corpus.write_text("One story.\n<|endoftext|>\n" * 50)
    assert "first at <|endoftext|> in corpus.txt" in call("train", "corpus.txt", "--strict").err


@pytest.mark.parametrize("recipe", [*map("--model={}".format, DEFAULTS), *map("--preset={}".format, PRESETS)])
def test_every_recipe_loads_with_an_eos(recipe, tmp_path):
    for output in (f"{tmp_path}/model/", *[tmp_path / "bare.json"] * (recipe != "--preset=xlm")):
        call("train", PROSE, recipe, "--strict", "-o", output)
        tokenizer = tokcli.load(output)
        assert tokenizer.id_to_token(tokenizer.eos_id) in ("</s>", "<|endoftext|>", "[SEP]")
