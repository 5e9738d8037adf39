"""Shuffling, weights, budgets and exact totals."""

import gzip
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from mixtures import documents, files_in, number_of, write_source
from support import call, id_rows, jsonl_records, read_json, run, using_backend, write_jsonl

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.engine.kernels.blocks import sort_rows, take_ranges
from tokcli.rows.mixing import intake

A, B = documents("a", 6000), documents("b", 3000, (2, 30, 100))


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixtures")
    write_source(directory / "a.jsonl", A)
    write_source(directory / "b.jsonl", B)
    turns = [
        [{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in zip(A[:200], B, strict=False)
    ]
    write_jsonl(directory / "chats.jsonl", [{"messages": messages} for messages in turns])
    (directory / "long.txt").write_text("\n".join([" ".join(A), "short", " ".join(B)]))
    return directory


@pytest.fixture(autouse=True)
def in_corpus(laid_out, trained, monkeypatch):
    monkeypatch.chdir(laid_out)
    monkeypatch.setenv("TOKCLI_TOKENIZER", str(trained))


@pytest.fixture
def in_little_memory(monkeypatch):
    """A small corpus then takes many runs, and several levels of bins."""
    LIMITS.run = 100_000
    LIMITS.run_piece = 30_000
    LIMITS.most_sorted = 6_000
    LIMITS.least_sorted = 2_000
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "20000")


@pytest.fixture(scope="module")
def tokenizer(trained):
    return tokcli.load(trained)


def encode(flags, *more, **options):
    return call("encode", *flags.split(), *more, **options)


def texts_of(tokenizer, flags):
    return tokenizer.decode_batch(id_rows(encode(flags).out))


def tokens_in(tokenizer, texts):
    return sum(map(len, tokenizer.encode_batch(texts)))


def test_a_shuffle_is_a_uniform_permutation_that_follows_its_seed(tokenizer):
    shuffled = texts_of(tokenizer, "a.jsonl --shuffle")
    assert sorted(shuffled) == sorted(A)
    numbers = np.array(list(map(number_of, shuffled)))
    # Where a document goes depends neither on where it was, nor on where its neighbour goes.
    cells = np.histogram2d(np.arange(len(A)), numbers, 10)[0]
    assert 45 < ((cells - 60) ** 2 / 60).sum() < 125
    assert abs(np.corrcoef(np.argsort(numbers)[:-1], np.argsort(numbers)[1:])[0, 1]) < 0.04
    assert texts_of(tokenizer, "a.jsonl --shuffle --seed 1") != shuffled


MIXTURES = [
    "a.jsonl b.jsonl --shuffle --eos --format bin --val-fraction 0.05",
    "a.jsonl long.txt --shuffle --unit line --format megatron",
    "a.jsonl long.txt --weight long.txt=2 --weight a.jsonl=0.3 --format jsonl --val-fraction 0.3",
    "a.jsonl b.jsonl --shuffle --budget b.jsonl=50k --weight a.jsonl=1.5 --max-tokens 300k --eos --format ds",
    "long.txt a.jsonl --max-tokens 200001 --format tokens",
    "long.txt b.jsonl --shuffle --weight b.jsonl=0.5 --max-length 40 --overflow split --format jsonl",
    "long.txt a.jsonl --shuffle --weight long.txt=1.4 --max-length 100 --dropout 0.1 --format jsonl",
]


@pytest.mark.parametrize("flags", MIXTURES)
@pytest.mark.quick_cases(2)
def test_the_bytes_depend_on_neither_threads_nor_blocks_nor_memory(flags, request, tmp_path):
    encode(flags, "--shard-tokens", "150k", "-j", 1, "-o", f"{tmp_path}/one/")
    request.getfixturevalue("in_little_memory")
    encode(flags, "--shard-tokens", "150k", "-j", 5, "-o", f"{tmp_path}/many/")
    assert files_in(tmp_path / "one") == files_in(tmp_path / "many")


def test_long_documents_stay_whole(in_little_memory):
    assert sorted(encode("long.txt a.jsonl --shuffle --weight long.txt=2").out.splitlines()) == sorted(
        encode("long.txt long.txt a.jsonl").out.splitlines()
    )


def test_a_pipe_and_a_compressed_file_give_the_same(laid_out, trained):
    flags = "--input-format", "jsonl", "--shuffle", "-t", trained
    piped = run("encode", "-", *flags, "--budget=-=20k", stdin=gzip.compress((laid_out / "a.jsonl").read_bytes()))
    assert piped.stdout == call("encode", "a.jsonl", *flags, "--budget", "a.jsonl=20k").stdout


def test_weights_repeat_and_thin(tokenizer):
    counts = Counter(texts_of(tokenizer, "a.jsonl b.jsonl --weight a.jsonl=2.25 --weight b.jsonl=0.1"))
    assert {counts[text] for text in A} == {2, 3} and {counts[text] for text in B} == {0, 1}
    for texts, weight in ((A, 2.25), (B, 0.1)):
        assert sum(counts[text] * len(text) for text in texts) == pytest.approx(weight * sum(map(len, texts)), abs=700)


def test_unshuffled_sources_keep_their_order(tokenizer):
    mixed = texts_of(tokenizer, "a.jsonl b.jsonl --weight b.jsonl=2")
    assert [text for text in mixed if text[0] == "a"] == A and [text for text in mixed if text[0] == "b"] == B + B


@pytest.mark.parametrize("flags", ["", "--shuffle"])
def test_every_tenth_has_the_asked_shares(flags, tokenizer, tmp_path):
    for tag in "cd":
        write_source(tmp_path / f"{tag}.jsonl", documents(tag, 80_000, (1, 4)))
    budgets = f"--budget {tmp_path}/c.jsonl=700k --budget {tmp_path}/d.jsonl=300k"
    rows = id_rows(encode(f"{tmp_path} {budgets} {flags}").out)
    is_first = np.repeat([tokenizer.id_to_token(row[0])[0] == "c" for row in rows], list(map(len, rows)))
    assert [tenth.mean() for tenth in np.array_split(is_first, 10)] == pytest.approx([0.7] * 10, abs=0.02)


@pytest.mark.parametrize("amount", ["30k", "60kB"])
def test_a_budget_is_a_sample_from_across_the_source(amount, tokenizer):
    sample = texts_of(tokenizer, f"a.jsonl --budget a.jsonl={amount}")
    size, wanted = (tokens_in(tokenizer, sample), 30_000) if amount == "30k" else (sum(map(len, sample)), 60_000)
    assert wanted <= size < wanted + max(map(len, A))
    assert len(set(sample)) == len(sample)
    assert min(np.histogram(list(map(number_of, sample)), 5, (0, len(A)))[0]) > len(sample) / 7
    assert set(sample) < set(texts_of(tokenizer, f"a.jsonl --budget a.jsonl={amount.replace('0', '5')}"))


def test_a_budget_never_repeats_unasked(tokenizer, tmp_path):
    whole = tokens_in(tokenizer, B)
    assert "--weight" in encode(f"b.jsonl --count --budget b.jsonl={whole + 1}", status=2).err
    assert (
        0 <= int(encode(f"b.jsonl --count --allow-lossy --budget b.jsonl={whole * 5 // 2}").out) - whole * 5 // 2 < 500
    )
    assert int(encode(f"b.jsonl --count --strict --budget b.jsonl={whole}").out) == whole
    (tiny := tmp_path / "h.txt").write_text("hello world\n")
    assert "has only 12 B" in encode(f"{tiny} --budget {tiny}=10G -o {tmp_path}/out/", status=2).err
    assert not (tmp_path / "out").exists()


def test_a_mild_shortfall_that_shows_only_after_long_work_is_filled(tokenizer):
    LIMITS.costly_encoding = 1000
    assert "1.50 epochs" in encode(f"b.jsonl --count --strict --budget b.jsonl={tokens_in(tokenizer, B) * 3 // 2}").err


def test_a_small_budget_keeps_its_temporary_file_small(laid_out, in_little_memory, monkeypatch):
    sizes, take = [], intake.Intake.take
    monkeypatch.setattr(
        intake.Intake, "take", lambda self, blocks: take(self, blocks) or sizes.append(self.runs[-1].end)
    )
    encode("a.jsonl --budget a.jsonl=2k --format bin --eos")
    encode("a.jsonl --weight a.jsonl=1 --format bin --eos")
    assert sizes[0] < sizes[1] / 10


@pytest.mark.parametrize("mixing", ["", "--shuffle", "--weight a.jsonl=3", "--shuffle --budget b.jsonl=200k"])
@pytest.mark.parametrize("format_", ["ids", "jsonl", "bin", "megatron", "parquet", "ds"])
def test_max_tokens_is_exact(mixing, format_, tmp_path):
    total = random.Random(mixing + format_).randrange(50_000, 150_000)
    flags = f"a.jsonl b.jsonl {mixing} --max-tokens {total} --eos --format {format_} --val-fraction 0.02"
    encode(flags, "-o", f"{tmp_path}/")
    assert read_json(tmp_path / "manifest.json")["splits"]["train"]["tokens"] == total
    train = next(path for path in sorted(tmp_path.iterdir()) if path.name.startswith("train"))
    assert tokcli.decode_files(train, output=tmp_path / "text.txt", strict=True).tokens == total


def test_max_tokens_alone_is_the_start_of_the_plain_output(in_little_memory):
    whole = encode("long.txt --format bin --eos --unit line").stdout
    for total in (1, 77_777):
        assert encode(f"long.txt --format bin --eos --unit line --max-tokens {total}").stdout == whole[: 2 * total]
    assert [len(row["input_ids"]) for row in jsonl_records(encode("long.txt --format jsonl --max-tokens 50k").out)] == [
        50_000
    ]
    assert "before 1 input, such as b.jsonl" in encode("a.jsonl b.jsonl --max-tokens 100").err
    assert "of the 1,000,000,000 tokens" in encode("b.jsonl --max-tokens 1e9 --count --strict").err


def test_max_tokens_keeps_the_shares_and_repeats_nothing_needlessly(tokenizer):
    mixed = texts_of(tokenizer, "a.jsonl b.jsonl --weight a.jsonl=3 --shuffle --max-tokens 100k")
    first, second = 3 * tokens_in(tokenizer, A), tokens_in(tokenizer, B)
    assert tokens_in(tokenizer, [text for text in mixed if text[0] == "a"]) == pytest.approx(
        1e5 * first / (first + second), abs=600
    )
    assert len(set(mixed)) == len(mixed)


def test_held_out_documents_are_never_in_train_and_are_those_of_a_plain_run(tmp_path):
    for name, flags in (("plain", ""), ("mixed", "--shuffle --weight a.jsonl=3.5")):
        encode(f"a.jsonl b.jsonl --val-fraction 0.1 --format ids {flags} -o {tmp_path}/{name}/")
    plain, val, train = (
        (tmp_path / name).read_text().splitlines() for name in ("plain/val.ids", "mixed/val.ids", "mixed/train.ids")
    )
    assert sorted(val) == sorted(plain) and not set(val) & set(train)
    assert "--weight" in encode(f"a.jsonl a.jsonl --val-fraction 0.1 -o {tmp_path}/twice.txt", status=1).err


def test_the_summary_and_the_manifest_give_each_source(tokenizer, laid_out, tmp_path):
    sources = [{"path": laid_out / "a.jsonl", "weight": 2}, laid_out / "b.jsonl"]
    summary = tokcli.encode_files(sources, output=tmp_path / "a.jsonl", checksum="xxh3", shuffle=True)
    first, second = 2 * tokens_in(tokenizer, A), tokens_in(tokenizer, B)
    expected = [
        {
            "name": "a.jsonl",
            "documents": 12_000,
            "tokens": first,
            "share": round(first / (first + second), 6),
            "epochs": 2,
        },
        {
            "name": "b.jsonl",
            "documents": 3_000,
            "tokens": second,
            "share": round(second / (first + second), 6),
            "epochs": 1,
        },
    ]
    assert read_json(tmp_path / "a.jsonl.manifest.json")["sources"] == expected
    assert [(one["tokens"], one["epochs"]) for one in summary.sources] == [(first, 2), (second, 1)]
    assert f"{first:,}" in encode("a.jsonl b.jsonl --weight a.jsonl=2 --count").err.splitlines()[2]


@pytest.mark.parametrize(
    "flags",
    [
        "chats.jsonl --chat-template {} --format jsonl",
        "a.jsonl --chunk 30",
        "a.jsonl --target-field text --field text --max-length 30",
        "a.jsonl --offsets --max-length 9 --pad --pad-token </s>",
    ],
)
def test_every_kind_of_row_is_shuffled_whole(flags, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    )
    plain, shuffled = (encode(flags.format(template), *more).out.splitlines() for more in ((), ["--shuffle"]))
    assert sorted(plain) == sorted(shuffled) and plain != shuffled
    path = flags.split()[0]
    assert Counter(encode(flags.format(template), "--weight", f"{path}=2").out.splitlines()) == Counter(plain * 2)


def test_packing_comes_after_mixing(tokenizer):
    rows = jsonl_records(encode("a.jsonl --shuffle --pack 512 --keep text --max-tokens 20001").out)
    assert sum(len(row["input_ids"]) for row in rows) == 20_001
    for row in rows:
        edges = pairwise(np.cumsum([0, *row["seq_lengths"]]))
        assert all(
            map(
                str.startswith,
                row["text"],
                (tokenizer.decode(row["input_ids"][a:b], skip_special_tokens=True) for a, b in edges),
            )
        )


@pytest.mark.parametrize(
    "flags", [MIXTURES[0], MIXTURES[1].replace("a.jsonl long.txt", "long.txt a.jsonl"), MIXTURES[3], MIXTURES[6]]
)
@pytest.mark.parametrize("stage", ["encoding", "writing"])
@pytest.mark.quick_cases(2)
def test_an_interrupted_run_is_resumed_without_encoding_it_all_again(
    flags, stage, in_little_memory, tmp_path, monkeypatch
):
    from tokcli.execution.meter import Meter

    command, encoded, advance = f"{flags} --shard-tokens 20k --resume -o {tmp_path}/", [], Meter.advance
    encode(f"{command}whole/")

    def watched(self, size):
        advance(self, size)
        encoded.extend([size] * (self._stage == "encoding"))
        if stops and self._stage == stage and self.done > 0.8 * self.total:
            raise MemoryError

    monkeypatch.setattr(Meter, "advance", watched)
    stops = True
    encode(f"{command}broken/", status=1)
    stops, first = False, sum(encoded)
    resumed = encode(f"{command}broken/")
    assert files_in(tmp_path / "broken") == files_in(tmp_path / "whole")
    if "--max-length" not in flags:  # Those rows are so few that they wait in memory.
        assert sum(encoded) - first < 0.7 * first
    assert ("--resume kept" in resumed.err) == (stage == "writing")


def test_damaged_or_outdated_rows_are_not_resumed(in_little_memory, tmp_path):
    source, bad = write_source(tmp_path / "a.jsonl", A), tmp_path / "b.jsonl"
    command = f"{source} {bad} --shuffle --eos --format bin --resume -o {tmp_path}/"
    for number, victim in enumerate((tmp_path / "0/.slices/rows", source)):
        bad.write_text('{"text": 1 24}\n')
        encode(f"{command}{number}/", status=1)
        bad.write_text('{"text": "24"}\n')
        data = victim.read_bytes()
        victim.write_bytes(data.replace(b"a1 ", b"c1 ", 1) if number else data[:150_000] + b"damage" + data[150_006:])
        encode(f"{command}{number}/")
        encode(f"{command}fresh{number}/")
        assert files_in(tmp_path / str(number)) == files_in(tmp_path / f"fresh{number}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("a.jsonl --weight b.jsonl=2", "not an input"),
        ("a.jsonl --weight a.jsonl=0", "a weight cannot be"),
        ("a.jsonl --weight 2", "is not PATH=W"),
        ("a.jsonl --budget a.jsonl=10B", "10G for tokens, or 10GB"),
        ("a.jsonl --budget a.jsonl=lots", "such as 2GB"),
        ("a.jsonl --budget a.jsonl=1k --weight ./a.jsonl=2", "give one"),
        ("a.jsonl --budget a.jsonl=1k --slice 0/2", "a slice sees a part"),
        ("a.jsonl --max-tokens 0", "--max-tokens cannot be 0"),
    ],
)
def test_refusals(flags, words):
    assert words in encode(flags, status=2).err


@pytest.mark.parametrize("flags", ["--shuffle", "--budget long.txt=10k", "--weight long.txt=0.3"])
@pytest.mark.parametrize("format_", ["bin", "megatron"])
def test_a_text_file_that_is_one_document_cannot_be_mixed(flags, format_, tmp_path):
    assert "--unit line" in encode(f"long.txt {flags} --format {format_} -o {tmp_path}/out/", status=2).err
    assert not list(tmp_path.iterdir())


def test_whole_files_are_mixed_where_that_comes_near_what_was_asked(tmp_path, trained):
    for number, text in enumerate(B[:300]):
        (tmp_path / f"{number}.txt").write_text(text)
    encode(f"{tmp_path} --shuffle --budget {tmp_path}=5k --val-fraction 0.1 --strict -o {tmp_path}/out/train.bin")
    encode("long.txt --shuffle --unit file --format bin --strict")
    assert (
        "--unit line" in run("encode", "-t", trained, "--shuffle", "-o", tmp_path / "a.bin", stdin="a\nb", status=2).err
    )


def test_training_on_a_budget_is_training_on_that_sample(tokenizer, tmp_path):
    write_source(tmp_path / "sample.jsonl", texts_of(tokenizer, "a.jsonl --budget a.jsonl=100kB --seed 3"))
    flags = "b.jsonl", "--vocab-size", 900, "-o", "-"
    sampled = call("train", "a.jsonl", *flags, "--budget", "a.jsonl=100kB", "--seed", 3, "--weight", "a.jsonl=2")
    assert sampled.stdout == call("train", tmp_path / "sample.jsonl", *flags, "--weight", f"{tmp_path}=2").stdout
    trainer = tokcli.Trainer(vocab_size=900, seed=3)
    trainer.add_file("a.jsonl", budget="100kB", weight=2)
    trainer.add_file("b.jsonl")
    trainer.train().save(tmp_path / "t.json")
    assert (tmp_path / "t.json").read_bytes() == sampled.stdout
    assert "no tokens before training" in call("train", "a.jsonl", "--budget", "a.jsonl=1M", "-o", "-", status=2).err


@pytest.mark.parametrize("seed", range(20))
def test_the_kernels_equal_their_definitions(seed):
    rng, batches = np.random.default_rng(seed), []
    for _ in range(seed % 4):
        entries = np.zeros(rng.integers(0, 3000), [("key", "u8"), ("size", "u4"), ("tokens", "u4")])
        entries["key"] = rng.integers(0, 1 << 64, len(entries), np.uint64) >> rng.choice(
            [0, 30, 44], len(entries)
        ).astype("u8")
        entries["size"], entries["tokens"] = rng.integers(0, 9, len(entries)), np.arange(len(entries))
        batches.append((entries.tobytes(), rng.bytes(int(entries["size"].sum()))))
    starts, sizes = (rng.integers(0, 50, 40, np.uint32).tobytes() for _ in range(2))
    results = []
    for backend in ("native", "python"):
        with using_backend(backend):
            indexes, datas = [index for index, _ in batches], [data for _, data in batches]
            results.append(
                [sort_rows(indexes, datas, bit) for bit in (0, 16, 55)]
                + [take_ranges(bytes(range(100)), starts, sizes)]
            )
    assert results[0] == results[1]


def test_a_long_document_that_crowds_out_a_source_is_a_stop(trained, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"{name}q" * 4000)
    flags = ("-t", trained, "--eos", "--shuffle", "--max-tokens", 5000, "-o", tmp_path / "out.bin")
    assert "more than its share" in call("encode", tmp_path / "a.txt", tmp_path / "b.txt", *flags, status=2).err
