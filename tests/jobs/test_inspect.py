"""inspect's figures, each against a value worked out from tokenizers' output or by hand."""

import json
import math
import re
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hard_text import hard_strings
from support import (
    CODE,
    CORPORA,
    PROSE,
    call,
    hf,
    hub_file,
    id_rows,
    lines_of,
    read_json,
    run,
    shared,
    using_backend,
    write_json,
    write_jsonl,
)

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.engine.kernels import id_formatter
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.text_counts import count_changed, count_text
from tokcli.engine.text.byte_alphabet import ALPHABET

T5, BERT = "google-t5/t5-small", "google-bert/bert-base-uncased"


def report(*arguments):
    return json.loads(call("inspect", *arguments, "--json").out)


def only(*arguments):
    [tokenizer] = report(*arguments)["tokenizers"]
    return tokenizer


def expected_figures(path, texts):
    oracle = hf(path)
    rows = [row.ids for row in oracle.encode_batch(texts, add_special_tokens=False)]
    uses, lengths = Counter(id_ for row in rows for id_ in row), list(map(len, rows))
    tokens, size = uses.total(), sum(len(text.encode()) for text in texts)
    words = sum(len(text.split()) for text in texts)
    named = {id_: oracle.id_to_token(id_) for id_ in uses}
    entropy = math.log2(sum((count / tokens) ** 2.5 for count in uses.values())) / -1.5
    unchanged = [oracle.decode(row, skip_special_tokens=False) == text for row, text in zip(rows, texts, strict=True)]
    scalars = {
        "documents": len(texts),
        "bytes": size,
        "characters": len("".join(texts)),
        "words": words,
        "tokens": tokens,
        "bytes_per_token": size / tokens,
        "characters_per_token": len("".join(texts)) / tokens,
        "tokens_per_word": tokens / words,
        "unk_rate": sum(count for id_, count in uses.items() if named[id_] in ("<unk>", "[UNK]")) / tokens,
        "byte_fallback_rate": sum(count for id_, count in uses.items() if re.fullmatch("<0x..>", named[id_])) / tokens,
        "round_trip_rate": sum(unchanged) / len(texts),
        "tokens_used": len(uses),
        "vocab_use": len(uses) / oracle.get_vocab_size(),
        "renyi_efficiency": entropy / math.log2(oracle.get_vocab_size()),
    }
    percentiles = {f"p{share}": np.percentile(lengths, share, method="inverted_cdf") for share in (50, 90, 95, 99)}
    return scalars, uses, lengths, percentiles, unchanged


def tokenizer_path(name, trained):
    return trained if name == "trained" else shared("mistral/tokenizer.json") if name == "mistral" else hub_file(name)


@pytest.mark.parametrize("name", ["trained", "mistral", T5, BERT])
def test_corpus_figures(name, trained):
    path = tokenizer_path(name, trained)
    found = only(path, "--corpus", PROSE, "--corpus", CODE)
    texts = [lines_of(PROSE), lines_of(CODE), lines_of(PROSE) + lines_of(CODE)]
    for corpus, lines in zip((*found["corpora"], found["all_corpora"]), texts, strict=True):
        scalars, uses, lengths, percentiles, unchanged = expected_figures(path, lines)
        assert {key: corpus[key] for key in scalars} == pytest.approx(scalars)
        assert corpus["lengths"] == pytest.approx(
            percentiles | {"min": min(lengths), "max": max(lengths), "mean": np.mean(lengths)}
        )
        for key, sign in (("most_used", -1), ("least_used", 1)):
            ranked = sorted(uses.items(), key=lambda item, sign=sign: (sign * item[1], item[0]))
            assert [(token["id"], token["count"]) for token in corpus[key]] == ranked[:10]
        assert all(sorted(uses.values())[-rank] == count for rank, count in corpus["rank_frequency"])
        assert [corpus["rank_frequency"][at][0] for at in (0, -1)] == [1, len(uses)]
        bins = corpus["length_histogram"]
        assert [b["documents"] for b in bins] == [sum(b["from"] <= n <= b["to"] for n in lengths) for b in bins]
        assert sum(b["documents"] for b in bins) == len(lines)
        assert corpus["loses_text"] == (not all(unchanged)) == bool(corpus["round_trip_failure"])
        if not all(unchanged):
            assert corpus["round_trip_failure"]["place"].endswith(f": line {unchanged.index(False) + 1}")
    prose, code = found["corpora"]
    assert (prose["parity"], code["parity"]) == (1, code["tokens"] / prose["tokens"])


@pytest.mark.parametrize("unit", ["line", "file"])
def test_figures_do_not_depend_on_blocks_threads_or_backend(trained, tmp_path, monkeypatch, unit):
    for preset in ("llama", "fastbpe", "bert"):
        call("train", PROSE, "--preset", preset, "--vocab-size", 1200, "-o", tmp_path / f"{preset}.json")
    (tmp_path / "plain.txt").write_text(" ".join(lines_of(PROSE)[1].split() * 9))
    corpora = [argument for path in (PROSE, CODE, tmp_path / "plain.txt") for argument in ("--corpus", path)]

    def figures(*flags):
        found = report(trained, *sorted(tmp_path.glob("*.json")), *corpora, "--unit", unit, *flags)["tokenizers"]
        corpora_ = [corpus for tokenizer in found for corpus in tokenizer["corpora"]]
        return [
            corpus | {"round_trip_failure": (corpus["round_trip_failure"] or {}).get("place")} for corpus in corpora_
        ]

    monkeypatch.setattr("tokcli.analysis.report.Inspection.add_profiles", lambda self: None)
    whole = figures("-j", 1)
    assert {corpus["loses_text"] for corpus in whole} == {True, False}
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "90")
    assert figures("-j", 3) == whole
    with using_backend("python"):
        assert figures() == whole


def test_the_counting_kernels_equal_their_definitions():
    texts = [text.encode() for text in hard_strings(300)] + [b"a\xe7\x8c b", b"\x80"]
    documents, decoded = Documents.of(texts), b"".join(text.strip() + b"\xff" for text in texts[:-5])
    with using_backend("python"):
        expected = count_text(documents), count_changed(documents, decoded)
    assert (count_text(documents), count_changed(documents, decoded)) == expected


def test_records_stdin_and_raw_bytes(trained, tmp_path):
    texts = ["one two\nthree", "", "猫"]
    write_jsonl(tmp_path / "a.jsonl", [{"body": text} for text in texts])
    assert (
        only(trained, "--corpus", tmp_path, "--field", "body")["corpora"][0]["tokens"]
        == expected_figures(trained, texts)[0]["tokens"]
    )
    result = run("inspect", trained, "--corpus", "-", "--errors", "bytes", "--json", stdin=b"a\xffb\nc\n")
    corpus = json.loads(result.out)["tokenizers"][0]["corpora"][0]
    assert (corpus["bytes"], corpus["characters"], corpus["round_trip_rate"]) == (4, 4, 1)
    assert "no text" in run("inspect", trained, "--corpus", "-", status=1).err


def test_a_tokenizer_that_loses_text_is_never_best(trained, tmp_path):
    (tmp_path / "ja.txt").write_text("\n".join(lines_of(PROSE)[25:27]))
    t5, ours = (
        one["corpora"][0] for one in report(hub_file(T5), trained, "--corpus", tmp_path / "ja.txt")["tokenizers"]
    )
    assert t5["tokens"] < ours["tokens"]
    assert (t5["is_best"], ours["is_best"]) == (False, True)


def test_dropped_characters_count_as_a_loss(tmp_path):
    path = write_json(
        tmp_path / "t.json", {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}, "decoder": {"type": "Fuse"}}
    )
    (tmp_path / "a.txt").write_text("aXaY\naa\n")
    corpus = only(path, "--corpus", tmp_path / "a.txt")["corpora"][0]
    assert (corpus["dropped_characters"], corpus["round_trip_rate"], corpus["is_best"]) == (2, 0.5, False)
    assert (corpus["round_trip_failure"]["text"], corpus["round_trip_failure"]["decoded"]) == ("aXaY", "aa")


@pytest.mark.parametrize("preset", ["gpt4o", "llama", "fastbpe"])
def test_the_sweep_equals_training_at_each_size(preset, tmp_path):
    trainer = tokcli.Trainer(preset=preset, min_frequency=1)
    trainer.add_file(PROSE)
    trainer.train(1500).save(tmp_path / "t.json")
    found, lines = (
        only(tmp_path / "t.json", "--corpus", PROSE, "--corpus", CODE, "--sweep"),
        lines_of(PROSE) + lines_of(CODE),
    )
    points = found["all_corpora"]["sweep"]
    assert (found["sweep_is_exact"], len(points), points[-1]["vocab_size"]) == (True, 6, 1500)
    for point in points:
        rows = trainer.train(point["vocab_size"]).encode_batch(lines, add_special_tokens=False)
        assert point["tokens"] == sum(map(len, rows))
    chosen = only(tmp_path / "t.json", "--corpus", PROSE, "--sizes", "1400,1200")["corpora"][0]["sweep"]
    assert [point["vocab_size"] for point in chosen] == [1200, 1400]


def test_the_profile(gpt2, trained):
    found = only(gpt2)
    texts = hf(gpt2).decode_batch([[id_] for id_ in range(50256)])
    wanted = {
        "model": "BPE",
        "vocab_size": 50257,
        "merge_count": 50000,
        "lossless": True,
        "compiled": True,
        "fault_count": 0,
    }
    assert {key: found[key] for key in wanted} == wanted
    assert sum(found["scripts"].values()) == 50257
    assert found["scripts"]["Cyrillic"] == sum(bool(re.fullmatch(" ?[а-яА-Я]+", text)) for text in texts)
    assert found["token_lengths"]["9"] == sum(len(text.strip(" ")) == 9 for text in texts)
    roles = {token["text"]: token["roles"] for token in only(trained)["special_tokens"]}
    assert roles == {"<unk>": ["unk"], "<s>": ["bos"], "</s>": ["eos"], "<pad>": ["pad"], "<mask>": ["mask"]}


def test_why_a_tokenizer_is_slow_or_lossy(trained, tmp_path):
    document = read_json(trained) | {"normalizer": {"type": "NFC"}}
    document["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"(?<=a)b+|\S+|\s"
    found = only(write_json(tmp_path / "t.json", document))
    assert (found["compiled"], found["lossless"]) == (False, False)
    assert "a pattern cannot be compiled" in found["speed_path"]
    assert found["loss_example"] == {"text": r"e\u0301", "decoded": r"\xe9"}


@pytest.mark.filterwarnings("ignore")
def test_faults(tmp_path):
    vocab = {token: id_ for id_, token in enumerate([*ALPHABET[2:], "bc", "ab", "abc", "xy"])} | {"!": 260, "?": 260}
    model = {"type": "BPE", "vocab": vocab, "merges": [["b", "c"], ["a", "b"], ["ab", "c"]]}
    document = {"model": model, "pre_tokenizer": {"type": "ByteLevel"}, "truncation": {"max_length": 128}}
    found = only(write_json(tmp_path / "bpe.json", document))
    counts = {"unreachable_tokens": 2, "missing_bytes": 2, "clashing_ids": 1, "missing_ids": 4, "saved_truncation": 1}
    assert {kind: count for kind, count in found["faults"].items() if count} == counts
    assert found["fault_examples"]["unreachable_tokens"] == ["256 'abc'", "257 'xy'"]
    pieces = [["<unk>", 0], ["a", -1], ["aa", -5], ["b", -1], ["b", -2], ["ab", -1]]
    found = only(write_json(tmp_path / "unigram.json", {"model": {"type": "Unigram", "unk_id": 0, "vocab": pieces}}))
    assert found["fault_examples"] == {"unreachable_tokens": ["2 'aa'"], "duplicate_tokens": ["'b'"]}
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n[unused0]\nthe\nThe\n##s\n##猫\n")
    examples = only(tmp_path / "vocab.txt", "--preset", "bert")["fault_examples"]
    assert [example.split()[0] for example in examples["unreachable_tokens"]] == ["3", "5", "7"]


def test_looking_up(gpt2):
    found = only(gpt2, "--find", " café", "--find", "Ġthe", "--id", 163, "--id", 628)
    assert [[token["id"] for token in search["tokens"]] for search in found["found"]] == [[40304], [262]]
    assert [token["text"] for token in found["ids"]] == [r"\xe7", r"\n\n"]
    lines = call("inspect", gpt2, "--list", "vocab").out.split("\n")[:-1]
    assert (len(lines), lines[40304]) == (50257, "40304\t' café'\tnormal")
    assert call("inspect", gpt2, "--list", "merges").out.startswith("0\t' '\t't'\t256\n")
    assert "50256" in call("inspect", gpt2, "--id", 99999, status=1).err


def test_text_and_its_explanation(gpt2):
    [shown] = only(gpt2, "--text", "a 猫 lower", "--explain")["texts"]
    assert shown["ids"] == hf(gpt2).encode("a 猫 lower").ids
    assert [segment["text"] for segment in shown["segments"]] == ["a", " 猫", " lower"]
    assert shown["stages"][-1] == {"stage": "pre-tokenizer", "pieces": ["a", " 猫", " lower"]}
    ranks = {
        tuple(line.split()): rank
        for rank, line in enumerate(lines_of(hub_file("openai-community/gpt2", "merges.txt"))[1:])
    }
    parts, applied = list("Ġlower"), []
    while known := [(ranks[pair], at) for at in range(len(parts)) if (pair := tuple(parts[at : at + 2])) in ranks]:
        rank, at = min(known)
        parts[at : at + 2] = ["".join(parts[at : at + 2])]
        applied.append((rank, parts[at].replace("Ġ", " ")))
    assert [(merge["rank"], merge["result"]) for merge in shown["words"][-1]["merges"]] == applied
    stages = only(hub_file(BERT), "--text", "Été[SEP]x!", "--explain")["texts"][0]["stages"]
    assert [stage["pieces"] for stage in stages[1:]] == [
        ["Été", "[SEP]", "x!"],
        ["ete", "[SEP]", "x!"],
        ["ete", "[SEP]", "x", "!"],
    ]


def test_the_loss_mask():
    result = call("inspect", shared("mistral"), "--text", lines_of(CORPORA / "chats.jsonl")[0]).out.split("\n")
    marked = ""
    for text, mask in ((result[at - 2], line) for at, line in enumerate(result) if "^" in line):
        marked += "".join(char for char, mark in zip(text, mask, strict=False) if mark == "^")
    assert marked.replace(" ", "").replace("·", " ") == "At 6:35, if the cook is on board.</s>"


def test_replacing_one_tokenizer_with_another(trained, gpt2, tmp_path):
    call("convert", trained, tmp_path / "same.gguf")
    call("convert", trained, tmp_path / "more.json", "--special", "<x>")
    write_json(tmp_path / "lower.json", read_json(trained) | {"normalizer": {"type": "Lowercase"}})
    same, more, lower, other = report(
        trained, *(tmp_path / name for name in ("same.gguf", "more.json", "lower.json")), gpt2
    )["comparisons"]
    flags = [[one[key] for key in ("keeps_ids", "can_replace", "splits_alike")] for one in (same, more, lower, other)]
    assert flags == [[True, True, True], [True, False, False], [True, False, False], [False, False, False]]
    assert "needs 1 more row" in more["verdict"]
    old, new = hf(trained).get_vocab(), hf(gpt2).get_vocab()
    both = old.keys() & new.keys()
    counts = [len(both), sum(old[token] != new[token] for token in both), len(old) - len(both), len(new) - len(both)]
    assert [other[key] for key in ("shared_tokens", "moved_ids", "only_in_first", "only_in_second")] == counts


def test_a_lost_merge_is_found(trained, tmp_path):
    document = read_json(trained)
    document["model"]["merges"].pop()
    fewer = write_json(tmp_path / "fewer.json", document)
    checks = ("--check=keeps_ids", "--check=splits_alike", "--check=can_replace", "--check=same_behaviour")
    splits, *others, _ = call("inspect", trained, fewer, "-q", *checks, status=1).err.splitlines()
    assert "splits_alike" in splits and "ids differ for" in splits
    assert [line.endswith("no text gives 1 token any more") for line in others] == [True, True]


def test_a_claimed_placeholder_keeps_the_ids(tmp_path):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    call("train", PROSE, "--vocab-size", 300, "--reserve", 2, "-o", old)
    call("convert", old, new, "--claim", "<tool>")
    [found] = report(old, new)["comparisons"]
    assert (found["keeps_ids"], found["can_replace"]) == (True, False) and "untrained" in found["verdict"]


def test_a_check_names_what_it_lacks(trained):
    assert "name a second one" in call("inspect", trained, "--check=keeps_ids", status=2).err
    assert "add --corpus" in call("inspect", trained, "--check=all_corpora.tokens>0", status=2).err
    assert (
        "which is 29" in call("inspect", trained, "--corpus", PROSE, "--check=all_corpora.documents>29", status=1).err
    )
    assert "no chat template" in call("inspect", trained, "--check=chat.writes_eos", status=1).err


def test_a_template_changes_the_ids(trained, tmp_path):
    call("convert", trained, tmp_path / "bos.json", "--bos")
    assert not report(trained, tmp_path / "bos.json")["comparisons"][0]["splits_alike"]


def test_checks(trained):
    corpora = ["--corpus", PROSE, "--corpus", CODE]
    passing = [
        "unk_rate<=0",
        "lossless",
        "vocab_size == 600",
        "lengths.max<1e4",
        "round_trip_rate>=99.9%",
        "model=BPE",
        "scripts.Khmer<1",
        "all_corpora.documents==66",
        "faults.missing_bytes==0",
        "can_replace",
    ]
    assert call("inspect", trained, trained, *corpora, "-q", *(f"--check={check}" for check in passing)).out == ""
    result = call("inspect", trained, *corpora, "--check", "documents>30", "--check", "unk_rate<=0", "--json", status=1)
    assert (
        result.err
        == f"tokcli: failed: documents>30, which is 29 for {trained} on {PROSE}\ntokcli: error: 1 of 4 checks failed\n"
    )
    assert [check["passed"] for check in json.loads(result.out)["checks"]] == [False, True, True, True]


def test_a_failed_check_says_why(trained, tmp_path):
    call("convert", trained, tmp_path / "more.json", "--add-token", "ferryman")
    checks = ("--check=can_replace", "--check=same_behaviour", "--check=keeps_ids")
    *failures, _ = call("inspect", trained, tmp_path / "more.json", "-q", *checks, status=1).err.splitlines()
    why = "every id is kept, but for 1 new token the embedding needs 1 more row"
    assert [failure.rpartition(": ")[2] for failure in failures] == [why, why]


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--check", "bytes_per_tokn>1"], "did you mean bytes_per_token?"),
        (["--check", "unk_rate<=0"], "add --corpus"),
        (["--check", "vocab_size"], "quote it"),
        (["--check", "vocab_size>many"], "a number"),
        (["--check", "moved_ids==0"], "two tokenizers"),
        (["--check", "__import__('os')"], "is not a figure"),
        (["--check", "scripts.Latn<=0"], "did you mean scripts.Latin?"),
        (["--unit", "file"], "add --corpus"),
        (["--sweep"], "need --corpus"),
        (["--explain"], "need --text"),
        (["--corpus", PROSE, "--sizes", "5"], "from 261 to 600"),
    ],
)
def test_usage(trained, flags, remedy):
    assert remedy in call("inspect", trained, *flags, status=2).err


def test_a_failed_check_raises_in_python(trained):
    assert [check["passed"] for check in tokcli.inspect(trained, check="vocab_size==600")["checks"]] == [True]
    with pytest.raises(tokcli.InputError, match="1 of 2 checks failed, such as vocab_size<5, which is 600 for"):
        tokcli.inspect(trained, check=["lossless", "vocab_size<5"])


def test_what_is_found_passes_strict(trained, tmp_path):
    lacking = write_json(tmp_path / "a.json", {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}})
    assert "1 character dropped" in tokcli.inspect(lacking, text="ab", strict=True)["notes"][0]
    (short := tmp_path / "short.txt").write_text("a\n")
    flags = ["--corpus", PROSE, "--corpus", short, "--parallel", "--sizes", "5,500", "--strict"]
    notes = call("inspect", trained, *flags).err
    assert "cannot be compared" in notes
    assert "the other sizes are left out" in notes
    (template := tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    chats = write_jsonl(tmp_path / "c.jsonl", [{"messages": turns, "documents": [{"text": "a"}]}])
    notes = tokcli.inspect(trained, corpus=chats, chat_template=template, strict=True)["notes"]
    assert any("leaves out the documents" in note for note in notes)


def test_a_far_id_costs_no_more_than_a_near_one(trained, tmp_path, monkeypatch, backend):
    document, far = read_json(trained), 2**24 - 1
    vocab = document["model"]["vocab"]
    near, vocab["Ġthe"] = vocab["Ġthe"], far
    path, tables = write_json(tmp_path / "far.json", document), []
    LIMITS.ids_worth_a_table = 0
    build = id_formatter.IdFormatter._table_of
    monkeypatch.setattr(
        id_formatter.IdFormatter,
        "_table_of",
        lambda self, ids, text_of: tables.append(len(ids)) or build(self, ids, text_of),
    )
    tracemalloc.start()
    try:
        (report,) = tokcli.inspect(path, waste=True)["tokenizers"]
        assert tracemalloc.get_traced_memory()[1] < 4 * far  # A list with an entry for each id takes twice that.
    finally:
        tracemalloc.stop()
    assert report["lossless"]
    assert report["faults"]["missing_ids"] == far + 1 - 600
    assert report["fault_examples"]["missing_ids"] == [str(near), "600", "601", "602"]
    written = call("encode", PROSE, "-t", path, "--format", "ids", "--unit", "line").out
    rows = [row.ids for row in hf(path).encode_batch(lines_of(PROSE))]
    assert id_rows(written) == rows
    assert tokcli.load(path).decode_batch(rows) == lines_of(PROSE)
    (tmp_path / "ids").write_text(written)
    assert call("decode", tmp_path / "ids", "-t", path).out.splitlines() == lines_of(PROSE)
    assert max(tables, default=0) <= 600
