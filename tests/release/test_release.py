"""Programs written against a release keep working, and what it stored still opens."""

import gzip
import json
import pickle
import re
import shlex
import shutil

import pytest
import released
from released import SAMPLE, STORED
from support import call, read_json

import tokcli

PINNED = read_json(released.PINNED)
# These commands give their old bytes after the upgrade steps of CHANGELOG.md.
UPGRADES = {
    "train prose.txt code.txt": "--unit line",
    "train code.txt --extend": "--unit line",
    "train large.txt --slice": "--unit line",
    "encode large.txt -t bpe.json --eos --format megatron": "--unit line",
    "encode chats.jsonl": "--turns all",
    "encode prose.txt --target": "--config no-eos.toml",
}


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    released.lay_out(directory := tmp_path_factory.mktemp("release"))
    return directory


@pytest.fixture
def directory(laid_out, monkeypatch):
    monkeypatch.chdir(laid_out)
    shutil.rmtree(laid_out / "out", ignore_errors=True)
    (laid_out / "out").mkdir()
    return laid_out


def test_exported_names_keep_their_arguments():
    api = released.exported_api()
    # Left out, `eos` now leaves the choice to the kind of batch.
    api["padded_batches"] = [
        one.replace("eos KEYWORD_ONLY None", "eos KEYWORD_ONLY False") for one in api["padded_batches"]
    ]
    # An answer now gets its stop token by default.
    api["Tokenizer.encode_chat"] = [
        one.replace("eos KEYWORD_ONLY True", "eos KEYWORD_ONLY False") for one in api["Tokenizer.encode_chat"]
    ]
    for name, old in PINNED["api"].items():
        positional = [parameter for parameter in old if "POSITIONAL" in parameter]
        assert api[name][: len(positional)] == positional, name
        # A parameter that had no default, and so ends with a space here, may have been given one.
        assert all(
            any(new == one or (one.endswith(" ") and new.startswith(one)) for new in api[name]) for one in old
        ), name
        assert not [new for new in api[name] if new not in old and new.endswith(" ") and "VAR_" not in new], name


def test_flags_keep_their_kinds_and_choices():
    flags = released.flags()
    flags["decode --format"] = flags["decode --input-format"]  # It is the output's now, and the next test tries it.
    assert [flag for flag, old in PINNED["flags"].items() if not set(old) <= set(flags.get(flag, ()))] == []


@pytest.mark.parametrize("format_", sorted({*PINNED["flags"]["decode --format"]} - {"str", "jsonl"}))
def test_decode_still_takes_a_format_that_only_ids_have(format_, directory):
    call("encode", "--text", SAMPLE, "-t", "bpe.json", "--format", format_, "--no-add-special", "-o", "out/a")
    path = "out/a.bin" if format_ == "megatron" else "out/a"
    assert call("decode", path, "-t", "bpe.json", "--format", format_, "--unit", "file").out == SAMPLE


@pytest.mark.parametrize("command", PINNED["commands"])
def test_commands_write_the_same_bytes(command, directory):
    upgrade = next((flags for start, flags in UPGRADES.items() if command.startswith(start)), "")
    if command.startswith("encode") and any("manifest" in name for name in PINNED["commands"][command]):
        upgrade += " --checksum sha256"
    (directory / "no-eos.toml").write_text("eos = false")
    stdout = call(*shlex.split(f"{command} {upgrade}")).stdout
    for path in directory.glob("out/.origins-*"):  # Each shard has gained this file.
        path.unlink()
    for path in directory.glob("out/*manifest.json"):  # They have gained keys, and one has another default.
        manifest = re.sub(rb'    "revision": [0-9]+,\n', b"", path.read_bytes())
        manifest = re.sub(rb',\s*"(?:sidecar|marks)": {[^}]*}|,\s*"(?:lines|tokens_xxh3)": [^,]+', b"", manifest)
        manifest = re.sub(rb',\s*"turns": "all"', b"", manifest)
        path.write_bytes(manifest.replace(b'"literal_special": true', b'"literal_special": false'))
    if "--offsets" in command:  # Its rows have gained a key.
        stdout, count = re.subn(rb',"word_ids":\[[^]]*]', b"", stdout)
        assert count == stdout.count(b"\n")
    if command.startswith("inspect"):  # Its report has gained keys.
        stdout = re.sub(rb',\s*"chat": ?\{[^{}]*\{[^{}]*\}\s*\}', b"", stdout)
        stdout = re.sub(rb'\s*"same_behaviour": ?\w+,\s*"difference": ?(?:null|"[^"]*"),', b"", stdout)
        stdout = re.sub(rb'\s*"split_example": ?(?:null|"(?:[^"\\]|\\.)*"),', b"", stdout)
        stdout, count = re.subn(rb',\s*"notes": ?\[\s*(?:"(?:[^"\\]|\\.)*",?\s*)*]', b"", stdout)
        assert count == 1
    assert released.digests(stdout, directory) == PINNED["commands"][command]


@pytest.mark.parametrize("name", PINNED["pickles"])
def test_pickled_tokenizers_and_their_files(name):
    for tokenizer in (pickle.loads((STORED / f"{name}.pickle").read_bytes()), tokcli.load(STORED / name)):
        assert tokenizer.encode(SAMPLE) == PINNED["pickles"][name]


def test_stored_manifests(directory):
    decoded = call("decode", "shards/manifest.json", "-t", "llama.json")
    assert (decoded.stdout, decoded.err) == ((STORED / "prose.txt").read_bytes(), "")
    stored = [(directory / name).read_bytes() for name in ("megatron.bin", "megatron.idx")]
    command = "encode prose.txt -t bpe.json --unit line --format megatron -o megatron --resume"
    assert "encoded again" in call(*command.split()).err
    assert [(directory / name).read_bytes() for name in ("megatron.bin", "megatron.idx")] == stored


def test_stored_counts(directory):
    trained = call("train", "prose.counts", "--vocab-size", 700, "--min-frequency", 1, "-o", "-")
    assert trained.stdout == (STORED / "llama.json").read_bytes()


@pytest.mark.filterwarnings("ignore:max_length cut off")
@pytest.mark.parametrize("name", released.BATCHES)
def test_stored_batch_positions(name, directory):
    stored = json.loads(gzip.decompress((STORED / "positions.json.gz").read_bytes()))[name]
    running = iter(released.batches_named(name, unit="line"))
    assert released.digest_of_batches(next(running) for _ in range(13)) == stored["first"]
    (batches := released.batches_named(name)).load_state_dict(stored["state"])
    assert released.digest_of_batches(batches) == stored["rest"]
