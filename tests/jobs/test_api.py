"""The jobs from Python: the flags as keywords, the same bytes, and errors in Python's words."""

import inspect
import json
import re
from pathlib import Path

import pytest
from support import CORPORA, PROSE, call, jsonl_records, located, optional_module, read_json

import tokcli
from tokcli.cli.main import COMMANDS, command_named

JOBS = {
    "encode": tokcli.encode_files,
    "decode": tokcli.decode_files,
    "convert": tokcli.convert,
    "inspect": tokcli.inspect,
}
ONLY_FOR_A_TERMINAL = {"quiet", "json"}


@pytest.mark.parametrize("name", JOBS)
def test_every_flag_is_a_keyword(name):
    known = inspect.signature(JOBS[name]).parameters.keys() | ONLY_FOR_A_TERMINAL
    for option in command_named(name).declared().values():
        assert not option.flags or known & {flag[2:].replace("-", "_") for flag in option.flags}, option.flags


@pytest.mark.parametrize("loads", [str, tokcli.load])
def test_encoding_and_decoding_give_the_commands_bytes(loads, trained, tmp_path):
    source, tokenizer, ours, theirs = CORPORA / "documents.jsonl", loads(trained), tmp_path / "a", tmp_path / "b"
    flags = "--format", "megatron", "--eos", "--shard-tokens", 100, "--summary", tmp_path / "summary.json"
    call("encode", source, "-t", trained, *flags, "-o", f"{theirs}/")
    summary = tokcli.encode_files(source, tokenizer, format="megatron", eos=True, shard_tokens=100, output=f"{ours}/")
    assert {path.name: path.read_bytes() for path in ours.iterdir()} == {
        path.name: path.read_bytes() for path in theirs.iterdir()
    }
    shown = json.loads((tmp_path / "summary.json").read_text().replace(str(theirs), str(ours)))
    assert summary.to_dict() | {"error": None} == shown
    assert summary.tokens == read_json(ours / "manifest.json")["tokens"]
    decoded = tokcli.decode_files(ours, tokenizer, output=tmp_path / "text.txt", skip_special=True)
    assert (tmp_path / "text.txt").read_bytes() == call("decode", theirs, "-t", trained, "--skip-special").stdout
    assert (decoded.documents, decoded.tokens) == (summary.documents, summary.tokens)


def test_inspect_returns_what_json_prints(trained):
    printed = call("inspect", trained, "--corpus", PROSE, "--json").out
    assert tokcli.inspect(trained, corpus=[PROSE]) == json.loads(printed)


def test_convert_writes_the_commands_file(trained, tmp_path):
    assert str(tmp_path / "b.json") in tokcli.convert(trained, tmp_path / "b.json").files
    call("convert", trained, tmp_path / "c.json")
    assert (tmp_path / "b.json").read_bytes() == (tmp_path / "c.json").read_bytes()


def test_errors_name_the_keyword_in_python_and_the_flag_in_a_shell(trained, tmp_path):
    with pytest.raises(tokcli.UsageError, match=r"^pad=True needs max_length or pack or chunk; add that"):
        tokcli.encode_files(PROSE, trained, output=tmp_path / "a.txt", pad=True)
    assert (
        "--pad needs --max-length or --pack or --chunk; add that"
        in call("encode", PROSE, "-t", trained, "--pad", status=2).err
    )
    with pytest.raises(tokcli.UsageError, match="vocab_size") as raised:
        trainer = tokcli.Trainer(vocab_size=10)
        trainer.add_file(PROSE)
        trainer.train()
    assert "--" not in str(raised.value)
    assert "--vocab-size" in call("train", PROSE, "--vocab-size", 10, "-o", tmp_path / "t.json", status=2).err


@pytest.mark.parametrize("name", ["data -o final.txt", "old --unit line.txt", "(--eos).txt"])
def test_a_name_that_looks_like_a_flag_stays_as_it_is(name, trained, tmp_path):
    with pytest.raises(tokcli.InputError) as raised:
        tokcli.encode_files(tmp_path / name, trained, output=tmp_path / "a.bin")
    assert str(tmp_path / name) in str(raised.value)


def test_messages_name_only_declared_options_and_switches_as_switches():
    options = {
        flag: spec for name in COMMANDS for spec in command_named(name).declared().values() for flag in spec.flags
    }
    switches = {
        flag
        for name in COMMANDS
        for spec in command_named(name).declared().values()
        if spec.kind is bool
        for flag in spec.flags
    }
    named = {
        found
        for path in Path(tokcli.__file__).parent.rglob("*.py")
        for found in re.findall(r"""\bflag\(['"](-[a-z-]+)['"](, True)?\)""", path.read_text(encoding="utf-8"))
    }
    assert len(named) > 50
    assert [flag for flag, is_switch in named if flag not in options or (is_switch and flag not in switches)] == []


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [("shard_tokens", 0, "give a whole number from 1 to"), ("checksum", "md5", "choose one of sha256, xxh3")],
)
def test_a_flag_a_keyword_and_a_config_key_get_the_same_check(key, value, remedy, trained, tmp_path):
    flag, output, config = "--" + key.replace("_", "-"), tmp_path / "a.bin", tmp_path / "a.toml"
    config.write_text(f"{key} = {json.dumps(value)}")
    for arguments in ((flag, value), ("--config", config)):
        assert remedy in call("encode", PROSE, "-t", trained, "-o", output, *arguments, status=2).err
    for keywords in ({key: value}, {"config": config}):
        with pytest.raises(tokcli.UsageError, match=f"{key} cannot be {value!r}; {remedy}"):
            tokcli.encode_files(PROSE, trained, output=output, **keywords)


def test_a_warning_points_at_the_callers_line(trained, tmp_path):
    with pytest.warns(tokcli.TokcliWarning) as seen:
        tokcli.encode_files(PROSE, trained, output=tmp_path / "a.jsonl", max_length=3)
    assert {warning.filename for warning in seen} == {__file__}


@pytest.mark.parametrize("view", ["as loaded", "selected", "transformed", "streamed"])
def test_a_dataset_is_read_as_it_is_seen(view, trained, tmp_path):
    datasets = optional_module("datasets")
    dataset = datasets.Dataset.from_dict({"text": [f"Ferry {number}" for number in range(2500)]})
    dataset = {
        "selected": dataset.select(range(2400, 0, -2)),
        "transformed": dataset.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]}),
        "streamed": dataset.to_iterable_dataset().map(lambda row: {"text": row["text"] + "!"}),
    }.get(view, dataset)
    summary = tokcli.encode_files(dataset, trained, output=tmp_path / "a.jsonl", strict=True)
    expected = tokcli.load(trained).encode_batch([row["text"] for row in dataset])
    assert [row["input_ids"] for row in jsonl_records((tmp_path / "a.jsonl").read_text())] == expected
    assert str(Path.home()) not in summary.sources[0]["name"] and "/" not in summary.sources[0]["name"]
    with pytest.raises(tokcli.UsageError, match="splits train, test; choose one"):
        tokcli.encode_files(datasets.DatasetDict(train=dataset, test=dataset), trained, count=True)


def test_a_tokenizer_of_transformers_is_taken_with_its_edits(tmp_path):
    theirs = optional_module("transformers").AutoTokenizer.from_pretrained(
        located("HuggingFaceTB/SmolLM2-135M-Instruct")
    )
    theirs.add_tokens(["first ferry"])
    tokcli.encode_files(CORPORA / "chats.jsonl", theirs, chat=True, output=tmp_path / "a.jsonl", strict=True)
    messages = jsonl_records((CORPORA / "chats.jsonl").read_text(encoding="utf-8"))[0]["messages"]
    ids = jsonl_records((tmp_path / "a.jsonl").read_text())[0]["input_ids"]
    assert len(theirs) - 1 in ids and ids == theirs.apply_chat_template(messages, return_dict=False)[: len(ids)]
