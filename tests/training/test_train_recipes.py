"""Every model and preset, and the flags that change them."""

import io
import json

import pytest
import sentencepiece
import tokenizers
import transformers
from hard_text import hard_strings
from support import CODE, GPT2, PROSE, hf, hf1_ids, hub_file, lines_of, read_json, refusal, run, shared, using_backend

import tokcli
from tokcli.engine.pipeline.presets import PRESETS
from tokcli.training.options import MODELS

RECIPES = [{"model": model} for model in MODELS] + [{"preset": preset} for preset in PRESETS]
OVERRIDES = [
    {"normalize": "nfkc", "lowercase": True, "split_digits": True},
    {"preset": "gpt2", "split_digits": True},
    {"preset": "qwen2", "normalize": "none", "pattern": r"\S+|\s"},
    {"preset": "t5", "byte_fallback": True, "split_digits": True, "character_coverage": 0.9},
    {"preset": "llama", "pattern": "▁?[^▁]+", "max_token_length": 5},
    {"model": "wordpiece", "lowercase": True, "pattern": r"\p{L}+", "default_specials": False},
    {"model": "char", "byte_fallback": True},
]
TEXTS = lines_of(PROSE) + lines_of(CODE) + hard_strings(100)


def size_for(options):
    return {"char": 300, "word": 100}.get(options.get("model"), 1000) + 200 * (options.get("preset") == "clip")


def train(files=(PROSE, CODE), **options):
    trainer = tokcli.Trainer(**{"vocab_size": size_for(options)} | options)
    for path in files:
        trainer.add_file(path)
    return trainer.train()


def contents(directory):
    """The record of training lists the inputs as they were given, and their order has no other effect."""
    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    record = json.loads(files["training.json"])
    record["inputs"].sort(key=str)
    return files | {"training.json": record}


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    """A file of English and French to train on, and lines that are held out."""
    lines = [line.replace("\t", " ") for line in lines_of(shared("en-fr/fra.txt"))[::4]]
    path = tmp_path_factory.mktemp("sentences") / "train.txt"
    path.write_text("".join(line + "\n" for number, line in enumerate(lines) if number % 10), encoding="utf-8")
    return path, lines[::10]


@pytest.mark.filterwarnings("ignore:the .* rarest characters")
@pytest.mark.parametrize("options", RECIPES + OVERRIDES, ids=str)
@pytest.mark.quick_cases(4)
def test_exact_size_same_bytes_and_the_same_ids_everywhere(options, tmp_path):
    ours = train(**options, min_frequency=1, jobs=2)
    assert ours.vocab_size == len(ours.vocab) == size_for(options)
    ours.save(f"{tmp_path}/native/")
    with using_backend("python"):
        train(files=(CODE, PROSE), **options, min_frequency=1).save(f"{tmp_path}/python/")
    assert contents(tmp_path / "native") == contents(tmp_path / "python")

    ids = ours.encode_batch(TEXTS)
    auto = transformers.AutoTokenizer.from_pretrained(tmp_path / "native")
    assert auto(TEXTS)["input_ids"] == ids == tokcli.load(tmp_path / "native").encode_batch(TEXTS)
    assert len(auto) == ours.vocab_size
    roles = [f"{role}_id" for role in ("bos", "eos", "pad", "unk", "mask")]
    assert [getattr(auto, role.replace("_", "_token_")) for role in roles] == [getattr(ours, role) for role in roles]
    if options.get("default_specials", True):
        assert len(set(map(len, auto(TEXTS, padding=True)["input_ids"]))) == 1
    if options.get("preset") == "xlm":
        assert isinstance(auto, transformers.XLMTokenizer)
        return
    path = tmp_path / "native/tokenizer.json"
    assert [encoding.ids for encoding in hf(path).encode_batch(TEXTS)] == ids
    plain = lines_of(PROSE) + lines_of(CODE)
    assert hf1_ids(path, plain) == ours.encode_batch(plain)


@pytest.mark.parametrize("options", [{"preset": "llama"}, {"model": "unigram"}], ids=str)
def test_byte_fallback_recipes_lose_nothing(options):
    tokenizer = train(**options)
    for text in ["  hi 𐀀\tok \n", "<0x41>", *lines_of(CODE)]:
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


def test_byte_fallback_survives_training():
    trainer = tokcli.Trainer(model="char", byte_fallback=True)
    trainer.add_text("ab")
    assert trainer.train().encode_detailed("aé").tokens == ["a", "<0xC3>", "<0xA9>"]


def count(tokenizer, lines):
    return sum(map(len, tokenizer.encode_batch(lines, add_special_tokens=False)))


@pytest.mark.quick_cases(0)
def test_wordpiece_compresses_as_well_as_hfs(sentences):
    corpus, held_out = sentences
    oracle = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    oracle.normalizer = tokenizers.normalizers.BertNormalizer()
    oracle.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    specials = list(PRESETS["bert"].specials)
    oracle.train(
        [str(corpus)],
        tokenizers.trainers.WordPieceTrainer(vocab_size=4000, special_tokens=specials, show_progress=False),
    )
    assert count(train([corpus], preset="bert", vocab_size=4000), held_out) <= count(oracle, held_out)


@pytest.mark.quick_cases(0)
def test_unigram_compresses_as_well_as_sentencepieces(sentences):
    corpus, held_out = sentences
    model = io.BytesIO()
    # With none of its extra limits on pieces, which we do not have either.
    free = {"split_by_unicode_script": False, "split_by_number": False, "character_coverage": 1.0}
    sentencepiece.SentencePieceTrainer.train(input=corpus, model_writer=model, vocab_size=4000, minloglevel=2, **free)
    theirs = sum(map(len, sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(held_out)))
    assert count(train([corpus], preset="t5", vocab_size=4000), held_out) <= theirs


@pytest.mark.parametrize("preset", ["bert", "t5", "fastbpe", "llama"])
@pytest.mark.quick_cases(1)
def test_the_same_bytes_for_any_thread_count(preset, sentences, tmp_path):
    for jobs in (1, 3):
        run(
            "train", sentences[0], "--preset", preset, "--vocab-size", 2000, "-j", jobs, "-o", tmp_path / f"{jobs}.json"
        )
    assert (tmp_path / "1.json").read_bytes() == (tmp_path / "3.json").read_bytes()


def test_what_each_recipe_does(sentences):
    def tokens(text, **options):
        return train([sentences[0]], **{"vocab_size": 3000} | options).encode_detailed(text).tokens

    assert tokens("the 100", preset="llama") == ["<s>", "▁the", "▁", "1", "0", "0"]
    assert tokens("Thé car", preset="bert") == ["[CLS]", "the", "car", "[SEP]"]
    assert tokens("The", preset="bert-cased") == ["[CLS]", "The", "[SEP]"]
    assert tokens("ｔｈｅ  car", preset="t5") == ["▁the", "▁car", "</s>"]
    assert tokens("the car", preset="fastbpe") == ["the</w>", "car</w>"]
    assert tokens("The zyzzyva.", model="word") == ["The", "<unk>", "."]
    assert tokens("THE 100", lowercase=True, split_digits=True) == ["the", "Ġ", "1", "0", "0"]
    assert tokens("I don't", pattern=r"\S+ \S+|.") == ["IĠdon't"]
    assert tokens("eQ", model="char", vocab_size=None, character_coverage=0.9) == ["e", "<unk>"]


@pytest.mark.parametrize("model", ["wordpiece", "unigram", "word"])
def test_max_token_length(model, sentences):
    tokenizer = train([sentences[0]], model=model, vocab_size=600, max_token_length=3)
    assert max(len(token.removeprefix("##")) for token in tokenizer.vocab if token[0] not in "<[") == 3


@pytest.mark.parametrize(
    "name",
    [GPT2, "FacebookAI/roberta-base", "google-bert/bert-base-uncased", "google-t5/t5-small", "mistral", "qwen2.5"],
)
@pytest.mark.quick_cases(2)
def test_like(name, tmp_path):
    source = hub_file(name) if "/" in name else shared(f"{name}/tokenizer.json")
    run("train", PROSE, CODE, "--like", source, "--vocab-size", 900, "--min-frequency", 1, "-o", tmp_path / "t.json")
    old, new = hf(source), hf(tmp_path / "t.json")
    assert new.get_vocab_size() == 900
    for part in ("normalizer", "pre_tokenizer", "decoder"):
        assert str(getattr(new, part)) == str(getattr(old, part))
    assert type(new.model) is type(old.model)

    def specials(path):
        return {token["content"] for token in read_json(path)["added_tokens"]}

    assert specials(tmp_path / "t.json") == specials(source)
    assert list(map(new.id_to_token, new.encode("", "").ids)) == old.encode("", "").tokens
    assert tokcli.load(tmp_path / "t.json").encode_batch(TEXTS) == [
        encoding.ids for encoding in new.encode_batch(TEXTS)
    ]


def test_a_used_directory_does_not_leak_into_the_new_tokenizer(tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"<old>": 300}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<old>"}')
    run("train", PROSE, "--vocab-size", 300, "--strict", "-o", tmp_path)
    ours, auto = tokcli.load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (ours.vocab_size, ours.eos_id) == (len(auto), auto.eos_token_id) == (300, 2)


def test_unknown_tokens_are_reported(tmp_path):
    assert "Unknown tokens make up 100" in run("train", "--model", "wordpiece", stdin="ab" * 99, cwd=tmp_path).err


def test_xlm_remembers_its_language(tmp_path):
    train(preset="xlm", lang="fr", vocab_size=700, min_frequency=1).save(tmp_path)
    french, english = tokcli.load(tmp_path), tokcli.load(tmp_path, lang="en")
    assert french.decode(french.encode("l'île", add_special_tokens=False)) == "l' ile"
    assert english.decode(english.encode("l'île", add_special_tokens=False)) == "l 'ile"


def test_special_tokens_and_roles(tmp_path):
    run(
        "train",
        PROSE,
        "--vocab-size",
        300,
        "--no-default-specials",
        "--special",
        "<a>",
        "--eos-token",
        "<b>",
        "-o",
        f"{tmp_path}/m/",
    )
    tokenizer = tokcli.load(tmp_path / "m")
    assert (tokenizer.encode("<a><b>"), tokenizer.eos_id, tokenizer.bos_id) == ([0, 1], 1, None)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--byte-fallback", "--byte-fallback"),
        ("--preset gpt2 --character-coverage 0.9", "--character-coverage"),
        ("--model wordpiece --byte-fallback", "--byte-fallback"),
        ("--preset fastbpe --byte-fallback", "--byte-fallback"),
        ("--model char --max-token-length 3", "--max-token-length"),
        ("--model word --character-coverage 0.9", "--character-coverage"),
        ("--preset bert --model unigram", "--model"),
        ("--preset xlm --normalize nfc -o m/", "--normalize"),
        ("--preset xlm", "directory"),
        ("--lang fr", "--lang"),
        ("--add 5", "--extend"),
        ("--pattern (", "--pattern"),
        ("--special é", "special token"),
        ("--character-coverage 2 --preset t5", "--character-coverage"),
        ("--weight other.txt=2", "not an input"),
        ("--weight 2", "--weight"),
        ("--min-frequency -1", "--min-frequency"),
        ("--model wordpiece --errors bytes", "--errors bytes"),
        ("-j 0", "jobs"),
    ],
)
def test_a_flag_that_cannot_apply_is_an_error(options, named, tmp_path):
    assert named in refusal("train", PROSE, *options.split(), cwd=tmp_path, status=2)
    assert not list(tmp_path.iterdir())
