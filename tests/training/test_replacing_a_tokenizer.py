"""Neither train, convert nor save ruins a model, or leaves old files in force beside a new tokenizer."""

import hashlib
import shutil
from pathlib import Path

import pytest
from support import CODE, PROSE, call, write_json

import tokcli


@pytest.fixture(autouse=True)
def _in_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("bad.txt").write_bytes(b"Training on this would fail at \xff")
    call("train", CODE, "--vocab-size", 300, "-o", "other.json")


def contents(directory="model"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def test_without_an_output_the_old_tokenizer_is_kept(trained):
    old = Path(shutil.copy(trained, "tokenizer.json")).read_bytes()
    name = f"tokenizer.{hashlib.sha256(old).hexdigest()[:12]}.json"
    call("train", "bad.txt", status=1)
    assert not Path(name).exists()
    assert f"kept as {name}" in call("train", PROSE, "--vocab-size", 300, "--strict").err
    assert (Path(name).read_bytes(), tokcli.load("tokenizer.json").vocab_size) == (old, 300)
    before = contents(".").keys()
    call("train", PROSE, "--vocab-size", 300)
    call("train", PROSE, "--vocab-size", 301, "-o", "tokenizer.json")
    assert contents(".").keys() == before


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model-00001-of-00002.bin", "consolidated.00.pth"])
@pytest.mark.parametrize("output", ["model/", "model/tokenizer.json"])
def test_weights_keep_their_tokenizer(weights, output, trained):
    shutil.copy(trained, "model/tokenizer.json")
    Path("model", weights).write_bytes(b"weights")
    before = contents()
    assert f"{weights} holds weights" in call("train", "bad.txt", "-o", output, status=1).err
    assert f"{weights} holds weights" in call("convert", "other.json", output, status=1).err
    with pytest.raises(tokcli.OutputError, match="holds weights"):
        tokcli.load("other.json").save(output)
    assert contents() == before
    call("convert", trained, output, "--special", "<new>", "--strict")  # No id moves.
    assert call("train", PROSE, "--vocab-size", 300, "-o", output, "--allow-lossy").err.count("holds weights") == 1
    assert tokcli.load("model").vocab_size == 300


def test_a_tokenizer_can_join_the_weights_that_were_saved_before_it():
    Path("model/model.safetensors").write_bytes(b"weights")
    write_json(Path("model/config.json"), {"model_type": "llama"})
    assert "holds weights" in call("train", "bad.txt", "-o", "model/", status=1).err
    tokcli.load("other.json").save("model/")
    assert tokcli.load("model").vocab_size == 300


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", "old"),
        ("chat_template.json", '{"chat_template": "old"}'),
        ("additional_chat_templates/tools.jinja", "old"),
        ("processor_config.json", '{"chat_template": "old"}'),
        ("tokenizer.model", "old"),
    ],
)
def test_a_leftover_stops_every_writer(name, content):
    (path := Path("model", name)).parent.mkdir(exist_ok=True)
    path.write_text(content)
    problem, before = f"{name.partition('/')[0]} would stay in force", contents()
    assert problem in call("train", "bad.txt", "-o", "model/", status=1).err
    assert problem in call("convert", "other.json", "model/", "--verify", "bad.txt", status=1).err
    with pytest.raises(tokcli.OutputError, match=problem):
        tokcli.load("other.json").save("model/")
    assert contents() == before


def test_a_tokenizer_json_would_hide_other_files(trained):
    shutil.copy(trained, "model/tokenizer.json")
    problem = "tokenizer.json would stay in force"
    assert problem in call("convert", "other.json", "model/", "--to", "vocab-merges", status=1).err
    assert problem in call("train", "bad.txt", "-o", "model/merges.txt", status=1).err
    assert problem in call("train", "bad.txt", "--preset", "xlm", "-o", "model/", status=1).err
    call("convert", trained, "model/", "--to", "vocab-merges", "--strict")  # It is the same tokenizer.


def test_an_old_config_would_describe_a_new_file():
    call("train", PROSE, "--eos-token", "<eot>", "-o", "model/")
    problem = "tokenizer_config.json would stay in force"
    assert problem in call("train", "bad.txt", "-o", "model/tokenizer.json", status=1).err
    assert problem in call("convert", "other.json", "model/tokenizer.json", status=1).err
    call("convert", "other.json", "model/beside.json", "--strict")


@pytest.mark.parametrize("flags", [[], ["--preset", "xlm"], ["--chat-template", "chat.jinja"]], ids=str)
def test_a_directory_can_be_written_again(flags):
    Path("chat.jinja").write_text("{{ messages[0].content }}")
    for corpus in (PROSE, CODE):
        call("train", corpus, *flags, "--strict", "-o", "model/")
    tokcli.load("model").save("model/")


@pytest.mark.parametrize("role", ["bos", "eos", "pad"])
def test_a_role_that_the_file_cannot_keep(role):
    flags, problem = (f"--{role}-token", "<x>"), f"no place for the {role.upper()} token '<x>'"
    assert problem in call("train", "bad.txt", *flags, "-o", "t.json", status=2).err
    assert problem in call("convert", "other.json", "t.json", *flags, "--verify", "bad.txt", status=2).err
    trainer = tokcli.Trainer(vocab_size=300, **{f"{role}_token": "<x>"})
    trainer.add_file(PROSE)
    with pytest.raises(tokcli.UsageError, match=problem):
        trainer.train().save("t.json")
    assert not Path("t.json").exists()


def test_a_role_that_follows_from_its_name_is_kept():
    call("train", PROSE, "--eos-token", "<eos>", "--strict", "-o", "t.json")
    assert tokcli.load("t.json").eos_id == tokcli.load("t.json").token_to_id("<eos>")


def test_a_file_that_drops_the_sources_eos_is_a_warning():
    call("train", PROSE, "--eos-token", "<eot>", "-o", "model/")
    error = call("train", CODE, "--extend", "model", "--add", 5, "-o", "t.json").err
    assert "warning: t.json has no place for the EOS token '<eot>', and loads with '</s>'" in error
