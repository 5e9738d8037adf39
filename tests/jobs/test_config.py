"""Config files, sources with flags of their own, numbers such as 32k, and the record of a trained directory."""

import pytest
import xxhash
from mixtures import documents, files_in, write_source
from support import call, read_json

import tokcli
from tokcli.core.options import amount, whole_number

A, B = documents("a", 300), documents("b", 200)
MIX = """
tokenizer = "model/"
eos = true
max_length = "1k"

[encode]
output = "out.jsonl"
shuffle = true

[[source]]
path = "data/*.jsonl"
weight = 2

[[source]]
path = "code/"
field = "content"
"""


@pytest.fixture
def project(tmp_path, trained, monkeypatch):
    """The config lies in project/, and the commands run elsewhere."""
    for name in ("project/data", "project/code", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    write_source(tmp_path / "project/data/a.jsonl", A)
    write_source(tmp_path / "project/code/b.jsonl", B, "content")
    write_source(tmp_path / "elsewhere/b.jsonl", B)
    call("convert", trained, f"{tmp_path}/project/model/")
    (tmp_path / "project/mix.toml").write_text(MIX)
    monkeypatch.chdir(tmp_path / "elsewhere")
    return tmp_path / "project"


def flags(project):
    source = project / "data/a.jsonl"
    return (
        source,
        "b.jsonl",
        "-t",
        project / "model",
        "--eos",
        "--shuffle",
        "--weight",
        f"{source}=2",
        "--format",
        "jsonl",
    )


@pytest.mark.parametrize("spelling", ["utf-8", "utf-8-sig", "utf-16", "crlf"])
def test_a_config_gives_the_bytes_of_its_flags(spelling, project):
    (project / "mix.toml").write_bytes(
        MIX.replace("\n", "\r\n").encode() if spelling == "crlf" else MIX.encode(spelling)
    )
    call("encode", "--config", "../project/mix.toml")
    assert (project / "out.jsonl").read_bytes() == call("encode", *flags(project)).stdout


def test_python_takes_the_file_or_its_tables(project):
    expected = call("encode", *flags(project), "--seed", 4).stdout
    tokcli.encode_files(config=project / "mix.toml", seed=4)
    sources = [{"path": project / "data", "weight": 2}, {"path": project / "code", "field": "content"}]
    tokcli.encode_files(sources, project / "model", eos=True, shuffle=True, seed="4", output="b.out.jsonl")
    assert (project / "out.jsonl").read_bytes() == (project / "../elsewhere/b.out.jsonl").read_bytes() == expected


@pytest.mark.parametrize("spelling", [["--max-length", "5"], ["--max-length=5", "--"]])
def test_the_command_line_wins(spelling, project):
    weight = "--weight", f"{project}/data=1"
    ours = call("encode", "--config", project / "mix.toml", "-o", "-", "--format", "jsonl", *weight, *spelling)
    assert ours.stdout == call("encode", *flags(project), "--weight", f"{project}/data/a.jsonl=1", *spelling).stdout
    other = call("encode", "--config", project / "mix.toml", "b.jsonl", "-o", "-")
    assert len(other.out.splitlines()) == len(B)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("shard-token = 5", "unknown key 'shard-token'; did you mean shard-tokens?"),
        ("[encode]\nval_fration = 0.1", "did you mean val_fraction?"),
        ('[[source]]\npath = "a"\nfeild = "b"', "source 1: unknown key 'feild'; did you mean field?"),
        ('[[sources]]\npath = "a"', "did you mean source?"),
        ('[[source]]\npath = "a"\neos = true', "a source takes path, weight"),
        ("[[source]]\nweight = 2", "source 1 has no path"),
        ('eos = "no"', "eos cannot be 'no'; give true or false"),
        ("max-length = 1.5", "give a whole number"),
        ("max-length = true", "give a whole number"),
        ('format = "binary"', "choose one of ids"),
        ("eos: true", "this is not TOML (Expected '=' after a key in a key/value pair (at line 1"),
        ('[[source]]\npath = "mix.toml"\nfield = "a"', "mix.toml: --field needs records"),
    ],
)
def test_mistakes_name_the_file_the_key_and_the_remedy(text, words, project):
    (project / "mix.toml").write_text(text)
    error = call("encode", "--config", project / "mix.toml", "-t", project / "model", status=2).err
    assert words in error and "mix.toml" in error


def test_every_command_takes_one_file(project):
    (config := project / "all.toml").write_text(
        """
        quiet = true
        [train]
        vocab-size = "0.4k"
        special = ["<|x|>"]
        output = "new/"
        source = [{path = "data", weight = 1.5}, {path = "code", template = 'code:\\n{content}'}]
        [encode]
        tokenizer = "new"
        inputs = "data/a.jsonl"
        output = "ids.bin"
        eos = true
        [decode]
        tokenizer = "new"
        source = ["ids.bin"]
        output = "text.txt"
        [convert]
        source = "new"
        dest = "new.tiktoken"
        [inspect]
        tokenizer = ["new", "new.tiktoken"]
        check = "vocab_size==400"
        source = [{path = "code", field = "content"}]
        """
    )
    for command in ("train", "encode", "decode", "convert", "inspect"):
        assert call(command, "--config", config).err == ""
    assert (project / "text.txt").read_text().startswith(f"{A[0]}</s>{A[1]}")
    assert tokcli.inspect(config=config)["tokenizers"][1]["corpora"][0]["documents"] == len(B)
    record = read_json(project / "new/training.json")
    assert record["settings"] == {"vocab_size": 400, "special_tokens": ["<|x|>"]}
    checksums = [xxhash.xxh3_128_hexdigest((project / name).read_bytes()) for name in ("data/a.jsonl", "code/b.jsonl")]
    assert [(one["name"], one["xxh3_128"]) for one in record["inputs"]] == list(
        zip(("data/a.jsonl", "code/b.jsonl"), checksums, strict=True)
    )
    assert (record["inputs"][0]["weight"], record["inputs"][1]["reading"]) == (1.5, {"template": "code:\n{content}"})


def test_the_trainer_writes_the_commands_record(project, tmp_path):
    call("train", "b.jsonl", project / "data", "--vocab-size", 350, "--weight", "b.jsonl=2", "-o", f"{tmp_path}/a/")
    trainer = tokcli.Trainer(vocab_size=350)
    trainer.add_file("b.jsonl", weight=2)
    trainer.add_file(project / "data")
    trainer.train().save(f"{tmp_path}/b/")
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


def test_a_sources_own_flags_are_part_of_what_resume_compares(project):
    def summary(**own):
        return tokcli.encode_files(
            [{"path": "b.jsonl", **own}], project / "model", output="o.bin", eos=True, resume=True
        )

    assert [summary(template=text).is_up_to_date for text in ("{text}.", "{text}.", "{text}!")] == [False, True, False]


def test_the_config_is_never_overwritten(project):
    assert (
        "is an input too" in call("encode", "--config", project / "mix.toml", "-o", project / "mix.toml", status=2).err
    )


def test_numbers():
    assert list(map(whole_number, ["32k", "1e6", "100M", "1.5B", "2T", "-3", "1_000", 1e8])) == [
        *(32_000, 10**6, 10**8, 15 * 10**8, 2 * 10**12, -3, 1000, 10**8)
    ]
    assert [amount("", text) for text in ("2GB", "1.5 MiB", "60M")] == [
        (2 * 10**9, "bytes"),
        (3 << 19, "bytes"),
        (6 * 10**7, "tokens"),
    ]
    assert "cannot be '1.5'; give a whole number" in call("train", "--vocab-size", "1.5", status=2).err


def test_an_empty_path_is_named(tmp_path):
    (tmp_path / "empty.toml").write_text('[[source]]\npath = ""\n')
    assert "source 1 has no path" in call("encode", "--config", tmp_path / "empty.toml", status=2).err
