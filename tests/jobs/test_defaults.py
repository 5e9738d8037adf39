"""The shortest commands make data that is right to train on."""

import json

import numpy as np
import pytest
from support import (
    CODE,
    CORPORA,
    PROSE,
    call,
    hf,
    hub_file,
    jsonl_records,
    lines_of,
    optional_module,
    read_json,
    write_json,
    write_jsonl,
)

import tokcli

BOS, EOS, PAD = 1, 2, 3
RECORDS = CORPORA / "documents.jsonl"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bare(trained, tmp_path):
    """A tokenizer with no BOS and no EOS."""
    return write_json(
        tmp_path / "bare.json", read_json(trained) | {"added_tokens": read_json(trained)["added_tokens"][:1]}
    )


def ids_of(batches):
    return [id_ for batch in batches for id_ in batch["input_ids"][batch["document_ids"] > 0].tolist()]


def test_the_first_two_commands():
    assert "warning" not in call("train", PROSE, "--vocab-size", 500, "--strict").err
    assert "Each document ends in </s>" in call("encode", RECORDS, "-o", "train.bin", "--strict").err
    texts = [record["text"] for record in jsonl_records(RECORDS.read_text())]
    assert call("decode", "train.bin", "--strict").out.split("</s>") == [*texts, ""]


@pytest.mark.parametrize(
    "flags", ["", "--format bin", "--format megatron", "--format ds", "--pack 4096 --format jsonl"]
)
def test_a_text_file_is_whole_where_documents_are_joined(flags, trained):
    summary = call("encode", CODE, "-t", trained, *flags.split(), "--strict", "--summary", "-", "-o", "out/").out
    assert (json.loads(summary)["documents"], json.loads(summary)["separator"]) == (1, "</s>")
    assert call("decode", "out", "-t", trained, "--unit", "file").out == CODE.read_text() + "</s>"
    call("encode", CODE, "-t", trained, *flags.split(), "--unit", "line", "-o", "out/")
    assert call("decode", "out", "-t", trained).out.count("</s>") >= len(list(filter(None, lines_of(CODE))))


def test_batches_keep_a_text_file_whole_and_end_packed_documents(trained):
    expected = [*hf(trained).encode(CODE.read_text()).ids, EOS]
    assert ids_of(tokcli.causal_batches(trained, CODE, batch_size=2, length=50)) == expected
    assert ids_of(tokcli.padded_batches(trained, CODE, batch_size=2, pack=4096)) == expected
    assert ids_of(tokcli.padded_batches(trained, CODE, batch_size=2, pack=4096, eos=False)) == expected[:-1]


@pytest.mark.parametrize(
    "options", [{"shuffle": 100}, {}, {"weights": [1]}, {"divide": "files", "shuffle": 100}], ids=str
)
def test_one_text_file_is_shuffled_and_shared_out_in_parts(options, trained, tmp_path):
    (tmp_path / "a.txt").write_text(text := PROSE.read_text() * 30)
    whole = [BOS, *hf(trained).encode(text).ids, EOS]

    def stream(rank):
        share = {"rank": rank, "world_size": 3}
        return tokcli.causal_batches(trained, "a.txt", batch_size=2, length=40, bos=True, **share, **options)

    shares = [ids_of(stream(rank)) for rank in range(3)]
    assert sorted(id_ for share in shares for id_ in share) == sorted(whole)
    assert list(map(len, shares)) == pytest.approx([len(whole) / 3] * 3, rel=0.1)
    running = iter(first := stream(1))
    begun = [next(running) for _ in range(7)]
    (second := stream(1)).load_state_dict(first.state_dict())
    assert ids_of([*begun, *second]) == shares[1]


def test_a_shuffle_of_one_text_file_changes_the_order(trained):
    plain, shuffled = (
        ids_of(tokcli.causal_batches(trained, PROSE, batch_size=2, length=32, shuffle=n)) for n in (0, 99)
    )
    assert plain != shuffled and sorted(plain) == sorted(shuffled)


def test_batches_stop_where_one_file_cannot_be_shared_out(trained):
    for batches in (
        tokcli.padded_batches(trained, PROSE, batch_size=2, pack=64, rank=0, world_size=2, divide="files"),
        tokcli.causal_batches(trained, PROSE, batch_size=2, length=8, shuffle=True, dropout=0.1),
    ):
        with pytest.raises(tokcli.UsageError, match='unit="line"'):
            iter(batches)


def test_batches_stop_at_a_test_split(trained, tmp_path):
    for name in ("train", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}])
    with pytest.raises(tokcli.TokcliError, match="test"):
        iter(tokcli.padded_batches(trained, tmp_path, batch_size=1))


def test_with_no_separator_joining_is_a_stop(bare, tmp_path):
    assert "--eos-token" in call("encode", RECORDS, "-t", bare, "-o", "a.bin", status=2).err
    assert "--bos-token" in call("encode", RECORDS, "-t", bare, "--format", "llmc", "-o", "a.bin", status=2).err
    assert "--eos-token" in call("encode", PROSE, "--target", PROSE, "-t", bare, status=2).err
    assert not (tmp_path / "a.bin").exists()
    with pytest.raises(tokcli.UsageError, match="no EOS"):
        iter(tokcli.padded_batches(bare, RECORDS, batch_size=1, pack=64))
    call("encode", RECORDS, "-t", bare, "--no-add-special", "--strict", "-o", "a.bin")
    tokcli.encode_files(RECORDS, bare, eos=False, output="b.bin", strict=True)
    assert (tmp_path / "a.bin").read_bytes() == (tmp_path / "b.bin").read_bytes()


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small", "FacebookAI/roberta-base"])
def test_a_tokenizer_that_ends_its_texts_gets_no_second_end(name, tmp_path):
    texts, path = ["one two", "three"], hub_file(name)
    call("encode", write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]), "-t", path, "-o", "a.bin")
    assert np.fromfile("a.bin", "<u2").tolist() == [id_ for one in hf(path).encode_batch(texts) for id_ in one.ids]


def test_targets_end_as_in_pair_batches(trained):
    pairs = jsonl_records(call("encode", PROSE, "--target", PROSE, "-t", trained, "--strict").out)
    batches = tokcli.pair_batches(trained, PROSE, PROSE, batch_size=1)
    assert [pair["labels"] for pair in pairs] == [batch["labels"][0].tolist() for batch in batches]
    assert {pair["labels"][-1] for pair in pairs} == {EOS}


def test_the_decoder_starts_where_the_model_does():
    torch = optional_module("torch")
    from transformers import AutoTokenizer
    from transformers.models.bart.modeling_bart import shift_tokens_right

    name = "facebook/bart-large-cnn"
    start = read_json(hub_file(name, "config.json"))["decoder_start_token_id"]
    labels = AutoTokenizer.from_pretrained(name)(text_target=["Bonjour toi"])["input_ids"]
    (batch,) = tokcli.pair_batches(name, texts=[("Hello you", "Bonjour toi")], batch_size=1)
    assert batch["labels"].tolist() == labels
    assert batch["decoder_input_ids"].tolist() == shift_tokens_right(torch.tensor(labels), 1, start).tolist()


def test_resume_never_takes_an_input_out_of_a_dataset(trained, tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("a", "b", "more/c"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name[-1]}])
    flags = "-t", trained, "--resume", "--strict", "--format", "bin", "-o", "d/"
    call("encode", "a.jsonl", "b.jsonl", *flags)
    before = {path: path.read_bytes() for path in tmp_path.glob("d/*")}
    for inputs in (["more/c.jsonl"], ["a.jsonl", "more/c.jsonl"]):
        assert "name the old inputs and then the new ones" in call("encode", *inputs, *flags, status=2).err
    assert {path: path.read_bytes() for path in tmp_path.glob("d/*")} == before
    (tmp_path / "b.jsonl").rename("renamed.jsonl")
    write_jsonl(tmp_path / "a.jsonl", [{"text": "edited"}])
    call("encode", "a.jsonl", "renamed.jsonl", "more/c.jsonl", *flags)
    assert call("decode", "d", "-t", trained).out == "edited</s>b</s>c</s>"


@pytest.mark.slow
def test_a_trainer_learns_nothing_from_padding(tmp_path):
    trl, datasets = optional_module("trl"), optional_module("datasets")
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub_file(name)
    summary = tokcli.encode_files(RECORDS, name, max_length=128, pad=True, output="p.parquet", strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tiny = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **tiny)).save_pretrained("tiny")
    config = trl.SFTConfig(per_device_train_batch_size=summary.rows, use_cpu=True, bf16=False, report_to="none")
    rows = datasets.Dataset.from_parquet("p.parquet", cache_dir=str(tmp_path / "cache"))
    (batch,) = trl.SFTTrainer(
        "tiny", args=config, train_dataset=rows, processing_class=tokenizer
    ).get_train_dataloader()
    texts = [record["text"] for record in jsonl_records(RECORDS.read_text())]
    assert int((batch["labels"] != -100).sum()) == sum(map(len, tokenizer(texts)["input_ids"]))
