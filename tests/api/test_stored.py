"""Batches from a dataset that `encode` wrote are those of its text."""

import json

import pytest
from support import CORPORA, PROSE, call, lines_of, optional_module

import tokcli

CHATS, PAIRS = CORPORA / "chats.jsonl", CORPORA / "en-fr.tsv"
TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}"


def plain(batches):
    return [{name: array.tolist() for name, array in batch.items()} for batch in batches]


def encode(trained, output, *flags, source=PROSE):
    call("encode", source, "-t", trained, "--unit", "line", *flags, "-o", output)


@pytest.mark.parametrize("format_", ["bin", "npy", "llmc", "ids", "jsonl", "parquet"])
@pytest.mark.parametrize("around", [["--eos"], ["--bos"], ["--bos", "--eos"]])
def test_texts(format_, around, trained, tmp_path):
    encode(trained, f"{tmp_path}/", "--format", format_, "--shard-tokens", 333, *around)
    expected = plain(tokcli.padded_batches(trained, PROSE, unit="line", batch_size=3, eos=True))
    assert plain(tokcli.padded_batches(trained, tmp_path, batch_size=3, eos=True)) == expected
    for marks in ({"bos": True}, {"eos": False}, {}):
        stored = plain(tokcli.causal_batches(trained, tmp_path, batch_size=3, length=50, **marks))
        # Unless the call asks for something else, the tokens come as they are stored, with EOS where there is room.
        marks = marks or {"bos": "--bos" in around, "eos": "--eos" in around or format_ not in ("bin", "npy", "llmc")}
        assert stored == plain(tokcli.causal_batches(trained, PROSE, unit="line", batch_size=3, length=50, **marks))


def test_a_folder_of_slices_and_a_missing_one(trained, tmp_path):
    for number in range(3):
        encode(trained, tmp_path / f"part{number}.bin", "--eos", "--slice", f"{number}/3")
    options = {"batch_size": 2, "length": 64}
    assert plain(tokcli.causal_batches(trained, tmp_path, **options)) == plain(
        tokcli.causal_batches(trained, PROSE, unit="line", **options)
    )
    for path in tmp_path.glob("part1*"):
        path.unlink()
    with pytest.raises(tokcli.InputError, match=r"lacks 1 slice: 1/3.*allow_lossy=True"):
        tokcli.causal_batches(trained, tmp_path, **options)
    with pytest.warns(tokcli.TokcliWarning, match="lacks 1 slice: 1/3"):
        assert list(tokcli.causal_batches(trained, tmp_path, allow_lossy=True, **options))


def test_held_out_documents_are_read_only_by_name(trained, tmp_path):
    encode(trained, f"{tmp_path}/", "--format", "bin", "--eos", "--val-fraction", 0.25)
    splits = json.loads((tmp_path / "manifest.json").read_text())["splits"]
    for source, split in ((tmp_path, "train"), (tmp_path / "val.bin", "val"), (tmp_path / "v*.bin", "val")):
        assert len(list(tokcli.padded_batches(trained, source, batch_size=1))) == splits[split]["documents"]


def test_a_tokenizer_of_transformers_is_taken(trained, tmp_path):
    encode(trained, f"{tmp_path}/")
    theirs = optional_module("transformers").PreTrainedTokenizerFast(tokenizer_file=str(trained), pad_token="<pad>")
    first, second = (next(iter(tokcli.padded_batches(one, tmp_path, batch_size=4))) for one in (trained, theirs))
    assert first["input_ids"].tolist() == second["input_ids"].tolist()


def test_a_position_in_a_dataset(trained, tmp_path):
    encode(trained, f"{tmp_path}/", "--format", "bin", "--eos", "--shard-tokens", 333)
    first, second = (tokcli.causal_batches(trained, tmp_path, batch_size=2, length=40, shuffle=5) for _ in range(2))
    loop = iter(first)
    next(loop), next(loop)
    second.load_state_dict(first.state_dict())
    assert plain(second) == plain(loop) != []


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_conversations_and_pairs(name, trained, tmp_path):
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    listed = "-t", trained, "--checksum", "sha256", "-o", tmp_path / name
    call("encode", CHATS, "--chat-template", template, *listed)
    expected = plain(tokcli.padded_batches(trained, CHATS, batch_size=2, chat=True, chat_template=TEMPLATE))
    assert plain(tokcli.padded_batches(trained, tmp_path / name, batch_size=2, chat=True)) == expected
    with pytest.raises(tokcli.UsageError, match="dataset of conversations"):
        tokcli.pair_batches(trained, tmp_path / name, batch_size=2)
    call("encode", PAIRS, "--field", 1, "--target-field", 2, "--eos", *listed)
    expected = plain(tokcli.pair_batches(trained, PAIRS, batch_size=3))
    assert plain(tokcli.pair_batches(trained, tmp_path / name, batch_size=3)) == expected


def test_another_tokenizer_and_a_damaged_shard_are_refused(trained, tmp_path):
    encode(trained, ids := tmp_path / "a.bin", "--eos")
    trainer = tokcli.Trainer(vocab_size=300)
    trainer.add_texts(lines_of(PROSE))
    with pytest.raises(tokcli.UsageError, match="another tokenizer"):
        tokcli.causal_batches(trainer.train(), ids, batch_size=1, length=8)
    ids.write_bytes(ids.read_bytes()[2:4] * 2 + ids.read_bytes()[4:])
    with pytest.raises(tokcli.InputError, match="checksum"):
        list(tokcli.causal_batches(trained, ids, batch_size=1, length=8))
