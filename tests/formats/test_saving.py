"""What a tokenizer came with is still there once it is saved."""

import pytest
import transformers
from model_directories import HARD, case, differing, lay_out
from support import CODE, GPT2, PROSE, call, read_json, shared, write_json
from transformers_probe import CHAT, ask

import tokcli
from tokcli.formats.hub import fetch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HUB_MODELS = [
    GPT2,
    SMOL,
    "albert/albert-base-v2",
    "facebook/bart-large-cnn",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token or sep_token }}{% endfor %}"


def changes(before, after):
    return {key: (before[key], after.get(key)) for key in before if before[key] != after.get(key)}


def copy_of(repository, directory):
    """The model's files, with a chat template and a key that nothing knows."""
    directory = lay_out(
        directory,
        {
            path.name: path
            for path in type(directory)(fetch(repository)).iterdir()
            if path.is_file() and path.suffix != ".safetensors"
        },
    )
    path = directory / "tokenizer_config.json"
    write_json(path, {"chat_template": TEMPLATE, "own_key": [1]} | (read_json(path) if path.exists() else {}))
    return directory


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, pairs = tmp_path_factory.mktemp("converted"), {}
    sources = {name: copy_of(name, root / name) for name in HUB_MODELS}
    sources |= {"mistral": shared("mistral"), "marian": shared("models/marian"), "mbart": case("mbart", root / "mbart")}
    for number, (name, source) in enumerate(sources.items()):
        call("convert", source, f"{root}/{number}/")
        pairs[name] = source, root / str(number)
    return pairs


@pytest.mark.slow
@pytest.mark.parametrize("version", [4, 5])
def test_transformers_behaves_the_same_after_convert(version, converted):
    seen = iter(ask(version, [("behaviour", directory) for pair in converted.values() for directory in pair]))
    assert {name: changed for name in converted if (changed := changes(next(seen), next(seen)))} == {}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* dropped, as in HF")
def test_both_versions_give_our_ids_for_a_saved_directory(tmp_path):
    call("train", PROSE, "--vocab-size", 800, "-o", f"{tmp_path}/trained/")
    call("train", PROSE, "--preset", "bert", "--vocab-size", 800, "-o", f"{tmp_path}/bert/")
    call("train", PROSE, "--like", SMOL, "--vocab-size", 800, "-o", f"{tmp_path}/like/")
    call("convert", SMOL, f"{tmp_path}/smol/")
    call("convert", shared("mistral"), f"{tmp_path}/mistral/", "--eos")
    for name in ("albert", "byt5", "deberta", "nllb", "internlm2"):
        tokcli.load(case(name, tmp_path / "sources" / name)).save(f"{tmp_path}/{name}/")
    tokcli.load(case("gpt2", tmp_path / "sources/gpt2", add_prefix_space=True)).save(f"{tmp_path}/space/")
    document = read_json(tmp_path / "space/tokenizer.json")
    tokcli.load(write_json(tmp_path / "sources/space.json", document)).save(f"{tmp_path}/generic-space/")
    directories = sorted(path for path in tmp_path.iterdir() if path.name != "sources")
    requests = [request for path in directories for request in (("ids", path, HARD), ("behaviour", path))]
    for version in (4, 5):
        answers = iter(ask(version, requests))
        for path in directories:
            assert differing(HARD, tokcli.load(path).encode_batch(HARD), next(answers)) == [], (version, path.name)
            seen = next(answers)
            if path.name != "albert":  # its own class has type ids in version 4 only
                assert ("token_type_ids" in seen["batch"]) == (path.name in ("bert", "deberta")), (version, path.name)
            assert path.name != "bert" or (seen["cls_token"], seen["sep_token"]) == ("[CLS]", "[SEP]")


@pytest.mark.parametrize("flags", [["--extend", "--add", 20], ["--prune", "--vocab-size", 8000], ["--like"]], ids=str)
@pytest.mark.slow
def test_training_keeps_the_settings(flags, tmp_path):
    config = read_json(shared("mistral/tokenizer_config.json"))
    config |= {"own_key": [1], "pad_token": "<unk>", "eot_token": "</s>", "truncation_side": "left"}
    source = lay_out(tmp_path / "source", {"tokenizer.json": shared("mistral/tokenizer.json")}, config)
    call("train", CODE, flags[0], source, *flags[1:], "-o", f"{tmp_path}/new/")
    before, after = ask(5, [("behaviour", source), ("behaviour", tmp_path / "new")])
    assert changes(before, after).keys() <= {"vocab_size", "size", "batch", "chat", "masked"}
    assert (after["padding_side"], after["special_tokens_map"]["eot_token"]) == ("left", "</s>")


def test_a_config_of_transformers_5_is_saved_as_both_read_it(trained, tmp_path):
    config = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<a>"], "name_or_path": "/home/a"}
    source = lay_out(tmp_path / "source", {"tokenizer.json": trained, "chat_template.jinja": b"a"}, config)
    lay_out(source, {"additional_chat_templates/rag.jinja": b"b"})
    call("convert", source, f"{tmp_path}/new/", "--special", "<b>")
    saved = read_json(tmp_path / "new/tokenizer_config.json")
    assert (saved["tokenizer_class"], saved["additional_special_tokens"]) == ("PreTrainedTokenizerFast", ["<a>", "<b>"])
    assert not saved.keys() & {"extra_special_tokens", "name_or_path"}
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path / "new")
    assert oracle.apply_chat_template(CHAT, chat_template="rag", tokenize=False) == "b"


def test_split_special_tokens_needs_a_directory(trained, tmp_path):
    source = tokcli.load(lay_out(tmp_path / "source", {"tokenizer.json": trained}, {"split_special_tokens": True}))
    with pytest.raises(tokcli.UsageError, match="split_special_tokens"):
        source.save(tmp_path / "a.json")
    source.save(f"{tmp_path}/new/")
    assert tokcli.load(tmp_path / "new").encode("<s>") == source.encode("<s>") != [source.bos_id]


def test_a_model_type_that_overrules_the_class_is_named_and_stops_a_save(trained, tmp_path):
    call("convert", trained, f"{tmp_path}/ours/")
    write_json(tmp_path / "ours/config.json", {"model_type": "qwen2"})
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")
    is_overruled = oracle(HARD)["input_ids"] != tokcli.load(tmp_path / "ours").encode_batch(HARD)
    assert is_overruled == (not transformers.__version__.startswith("4."))  # Version 4 keeps the saved class.
    problem = "as Qwen2Tokenizer, which gives other ids"
    assert problem in call("inspect", tmp_path / "ours").err
    assert problem in call("convert", tmp_path / "ours", f"{tmp_path}/other/x/", "--strict").err
    assert problem in call("convert", trained, f"{tmp_path}/ours/", status=1).err
    assert problem in call("train", PROSE, "--vocab-size", 400, "-o", f"{tmp_path}/ours/", status=1).err
    call("train", PROSE, "--preset", "qwen2", "--vocab-size", 400, "-o", f"{tmp_path}/qwen/")
    write_json(tmp_path / "qwen/config.json", {"model_type": "qwen2"})
    assert "warning" not in call("inspect", tmp_path / "qwen").err


@pytest.mark.filterwarnings("ignore::tokcli.TokcliWarning")
@pytest.mark.parametrize(
    ("preset", "name", "start"),
    [
        ("gpt2", "a.gguf", b"GGUF"),
        ("gpt4", "a.tiktoken", b"IQ== "),
        ("llama", "a.model", b"\n"),
        ("gpt2", "a.v2", b"{"),
    ],
)
def test_save_and_train_follow_the_suffix(preset, name, start, tmp_path):
    for output in (f"{tmp_path}/whole/", tmp_path / name):
        call("train", PROSE, "--preset", preset, "--vocab-size", 800, "-o", output)
    whole = tokcli.load(tmp_path / "whole")
    whole.save(tmp_path / f"saved-{name}")
    assert (tmp_path / name).read_bytes() == (tmp_path / f"saved-{name}").read_bytes()
    assert (tmp_path / name).read_bytes().startswith(start)
    assert tokcli.load(tmp_path / name).encode("the ferry 猫") == whole.encode("the ferry 猫", add_special_tokens=False)


def test_a_lossy_format_is_refused(tmp_path):
    assert (
        "cannot hold this WordPiece"
        in call("train", PROSE, "--preset", "bert", "-o", tmp_path / "a.model", status=2).err
    )
    trainer = tokcli.Trainer(vocab_size=400, pattern=r"\S+|\s+")
    trainer.add_file(PROSE)
    with pytest.raises(tokcli.TokenizerError, match=r"was not written, since llama\.cpp has no such split rule"):
        trainer.train().save(tmp_path / "a.gguf")
    error = call("train", PROSE, "--pattern", r"\S+|\s+", "-o", tmp_path / "a.gguf", status=2).err
    assert "cannot hold this split rule" in error
    assert "only a directory" in call("convert", shared("models/marian"), tmp_path / "a.json", status=2).err
    assert list(tmp_path.iterdir()) == []
