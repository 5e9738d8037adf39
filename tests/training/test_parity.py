"""Language-parity BPE, against tokenizers' own ParityBpeTrainer."""

import json
import random

import pytest
import tokenizers
from support import GPT2, PROSE, call, hf, hub_file, read_json, refusal, using_backend

import tokcli

ALPHABETS = {"en": "etaoinsh", "ru": "оеаинтс", "hi": "कखगािी", "zh": "的一是不了人我在有他"}


@pytest.fixture(scope="module")
def languages(tmp_path_factory):
    """The path of each made-up language's corpus, and of its parallel text. The first has by far the most text."""
    rng, directory, paths = random.Random(0), tmp_path_factory.mktemp("languages"), {}
    for (name, alphabet), size in zip(ALPHABETS.items(), (900, 200, 150, 120), strict=True):
        words = ["".join(rng.choices(alphabet, k=rng.randint(1, 6))) for _ in range(300)]
        shares = [1 / rank for rank in range(1, 301)]
        lines = [" ".join(rng.choices(words, shares, k=9)) + ", ok.\n" for _ in range(size + 30)]
        (directory / f"{name}.txt").write_text("".join(lines[30:]), encoding="utf-8")
        (directory / f"{name}.dev").write_text("".join(lines[:30]), encoding="utf-8")
        paths[directory / f"{name}.txt"] = directory / f"{name}.dev"
    return paths


def flags(languages):
    return [part for corpus, dev in languages.items() for part in ("--parity", f"{corpus}={dev}")]


def lines(path):
    return path.read_text(encoding="utf-8").splitlines(keepends=True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("--vocab-size 700", {}),
        ("--vocab-size 9000", {}),  # Every language retires.
        ("--vocab-size 700 --global-merges 150", {"global_merges": 150}),
        ("--vocab-size 700 --parity-window 10", {"variant": "window", "window_size": 10}),
        (
            "--vocab-size 700 --global-merges 99 --parity-window 3",
            {"variant": "window", "window_size": 3, "global_merges": 99},
        ),
    ],
)
@pytest.mark.quick_cases(3)
def test_the_merges_are_those_of_tokenizers(ours, theirs, languages, backend, tmp_path):
    call("train", *flags(languages), *ours.split(), "--unit", "line", "-o", tmp_path / "ours.json")
    reference = hf(tmp_path / "ours.json")
    reference.model = tokenizers.models.BPE()
    alphabet, count = tokenizers.pre_tokenizers.ByteLevel.alphabet(), int(ours.split()[1]) - 261
    trainer = tokenizers.trainers.ParityBpeTrainer(
        num_merges=count,
        min_frequency=2,
        initial_alphabet=alphabet,
        show_progress=False,
        **{"variant": "base"} | theirs,
    )
    texts = [[iter(lines(path)) for path in paths] for paths in (languages, languages.values())]
    trainer.train_from_iterator(reference, train_iterators=texts[0], dev_iterators=texts[1])
    assert read_json(tmp_path / "ours.json")["model"]["merges"] == json.loads(reference.to_str())["model"]["merges"]


@pytest.mark.parametrize(
    "options",
    [{}, {"superwords": 60}, {"superwords": 60, "global_merges": 400}, {"preset": "llama"}, {"preset": "fastbpe"}],
    ids=str,
)
@pytest.mark.quick_cases(1)
def test_python_and_both_backends_give_the_commands_file(options, languages, tmp_path):
    more = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    call("train", *flags(languages), *more, "--unit", "line", "--vocab-size", 700, "-o", tmp_path / "command.json")
    with using_backend("python"):
        trainer = tokcli.Trainer(vocab_size=700, **options)
        for corpus, dev in languages.items():
            trainer.add_texts(lines(corpus)[:50], parity=dev)
        for corpus, dev in languages.items():
            trainer.add_texts(lines(corpus)[50:], parity=dev)
        trainer.train().save(tmp_path / "python.json")
    assert read_json(tmp_path / "python.json") == read_json(tmp_path / "command.json")
    texts = [line for dev in languages.values() for line in lines(dev)]
    expected = [encoding.ids for encoding in hf(tmp_path / "command.json").encode_batch(texts)]
    assert tokcli.load(tmp_path / "command.json").encode_batch(texts) == expected


def test_it_is_fairer_than_plain_bpe(languages, tmp_path):
    call("train", *languages, "--vocab-size", 500, "-o", tmp_path / "plain.json")
    call("train", *flags(languages), "--vocab-size", 500, "-o", f"{tmp_path}/fair/")
    report = tokcli.inspect([tmp_path / "plain.json", tmp_path / "fair"], corpus=[*languages.values()], parallel=True)
    plain, fair = report["tokenizers"]
    assert fair["gini"] < plain["gini"] / 5
    assert fair["worst_ratio"] < 1.05 < plain["worst_ratio"]
    inputs = read_json(tmp_path / "fair/training.json")["inputs"]
    assert [(one["name"], one["language"], "parallel" in one) for one in inputs[1::4]] == [
        ("ru.dev", 2, True),
        ("ru.txt", 2, False),
    ]


def test_saved_counts_a_config_and_extending(languages, tmp_path):
    call("train", *flags(languages), "--vocab-size", 500, "-o", tmp_path / "direct.json")
    for corpus in languages:
        call("train", corpus, "--save-counts", tmp_path / corpus.stem)
    table = "".join(f'{corpus.stem} = "{dev}"\n' for corpus, dev in languages.items())
    (tmp_path / "train.toml").write_text(f'vocab-size = 500\noutput = "counted.json"\n[parity]\n{table}')
    call("train", "--config", tmp_path / "train.toml")
    assert read_json(tmp_path / "counted.json") == read_json(tmp_path / "direct.json")
    call("train", *flags(languages), "--extend", hub_file(GPT2), "--add", 40, "-o", tmp_path / "more.json")
    more = tokcli.load(tmp_path / "more.json")
    assert not any(more.decode([id_]).strip().isascii() for id_ in range(50257, 50297))


def test_refusals(languages, tmp_path):
    def message(*arguments, status=2):
        return refusal("train", *arguments, status=status, cwd=tmp_path)

    (tmp_path / "empty").touch()
    assert "belongs to no language" in message(*languages, PROSE, *flags(languages))
    assert "which is not an input" in message(PROSE, *flags(languages))
    assert "is not PATH=DEV" in message(PROSE, "--parity", PROSE)
    assert "empty has no text" in message("--parity", f"{PROSE}=empty", status=1)
    assert "without --parity" in message(PROSE, "--global-merges", 5)
    assert "merges of BPE" in message(*flags(languages), "--model", "wordpiece")
    assert "no languages" in message(*flags(languages), "--save-counts", "counts")
    assert "input" in message("--parity", f"{PROSE}=empty", "-o", "empty")
    trainer = tokcli.Trainer()
    trainer.add_text("some text", parity=PROSE)
    with pytest.raises(tokcli.UsageError, match="has to belong to a language"):
        trainer.add_text("more text")


def test_texts_that_cannot_be_translations_are_refused(languages, trained, tmp_path):
    (corpus, dev), (other, _), *_ = languages.items()
    pairs = ("--parity", f"{corpus}={dev}", "--parity", f"{other}={corpus}")
    (bad := tmp_path / "bad.txt").write_bytes(b"Counting this would fail at \xff")
    error = call("train", "--parity", f"{bad}={dev}", *pairs, "-o", tmp_path / "t.json", status=1).err
    assert "over 10 times as long" in error
    result = call("inspect", trained, "--corpus", corpus, "--corpus", dev, "--parallel", status=None)
    assert "over 10 times as long" in result.err
