"""Model directories with no tokenizer.json, against the library that each was published for."""

import json
import pickle
import re

import pytest
import sentencepiece
import tiktoken
import transformers
from model_directories import CASES, HARD, case, differing, from_hub, from_shared, lay_out, trained_model, udhr_lines
from support import PROSE, call, hub_file, id_rows, read_json, shared
from tiktoken.load import load_tiktoken_bpe
from transformers_probe import ask

import tokcli
from tokcli.api.tokenizer import Tokenizer
from tokcli.formats.fingerprint import fingerprint
from tokcli.formats.hf_classes import CLASSES
from tokcli.formats.loading import load_pipeline, target_side

OWN_CODE = {"glm4": ["[gMASK]", "<sop>"], "internlm2": ["<s>"]}  # with what that code puts before a text
LIKE_SENTENCEPIECE = ("llama", "yi")
SMALL = ("byt5", "deberta", "gemma", "mbart", "mbart50", "nllb")
# This is the pattern of Kimi's own code.
KIMI = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)

pytestmark = pytest.mark.filterwarnings("ignore:This sequence already has")


def encoded(*arguments):
    return id_rows(call("encode", *arguments).out)[0]


def test_every_family_has_a_case():
    tested_elsewhere = {"generic", "kimi", "qwen", "xlm"}
    assert {known.family for known in CLASSES.values()} == CASES.keys() - {"yi"} | tested_elsewhere


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in SMALL))
        for name in CASES
        if name not in (*OWN_CODE, *LIKE_SENTENCEPIECE)
    ],
)
@pytest.mark.quick_cases(2)
def test_classes_give_the_ids_of_transformers(name, tmp_path):
    ours, oracle = tokcli.load(case(name, tmp_path)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = HARD + udhr_lines()
    if name == "byt5":
        # docs/models.md lists both departures: the class takes U+001C beside a special token for a space, and leaves
        # the template's EOS out after a text that ends in one.
        texts = [text for text in texts if not re.search(r">\s*\x1c|\x1c\s*<", text)]
        bare = oracle(texts, add_special_tokens=False)["input_ids"]
        assert differing(texts, ours.encode_batch(texts), [[*ids, 1] for ids in bare]) == []
    else:
        assert differing(texts, ours.encode_batch(texts), oracle(texts)["input_ids"]) == []
    assert ours.encode("a b", "c") == oracle("a b", "c")["input_ids"]
    assert (ours.vocab_size, ours.pad_id, ours.unk_id) == (len(oracle), oracle.pad_token_id, oracle.unk_token_id)
    assert pickle.loads(pickle.dumps(ours)).encode_batch(HARD[:50]) == ours.encode_batch(HARD[:50])


@pytest.mark.slow
def test_llama_and_yi_give_the_ids_of_sentencepiece_and_of_transformers_4(tmp_path):
    texts = HARD + udhr_lines()
    (expected,) = ask(4, [("ids", case("llama", tmp_path / "llama"), texts)])
    assert differing(texts, tokcli.load(tmp_path / "llama").encode_batch(texts), expected) == []
    plain = [text for text in texts if "<unk>" not in text and "<|endoftext|>" not in text]
    expected = sentencepiece.SentencePieceProcessor(str(shared("models/yi/tokenizer.model"))).encode(plain)
    assert differing(plain, tokcli.load(shared("models/yi")).encode_batch(plain), expected) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_CODE)
def test_classes_with_code_of_their_own(name):
    directory = shared(f"models/{name}")
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
    # transformers takes a whole word that is spelled like a byte token for that byte, and SentencePiece does not.
    texts = [text for text in HARD + udhr_lines() if "<0x41>" not in text]
    prefix = oracle.convert_tokens_to_ids(OWN_CODE[name])
    expected = [prefix + ids for ids in oracle(texts, add_special_tokens=False)["input_ids"]]
    assert differing(texts, tokcli.load(directory).encode_batch(texts), expected) == []
    if name == "internlm2":
        # SentencePiece has stopped using a piece for NUL, which this model has and transformers uses.
        plain = [text for text in HARD + udhr_lines() if not any(t in text for t in ("s>", "<unk>", "<|im_", "\0"))]
        expected = sentencepiece.SentencePieceProcessor(str(directory / "tokenizer.model")).encode(plain, add_bos=True)
        assert differing(plain, tokcli.load(directory).encode_batch(plain), expected) == []


@pytest.mark.parametrize(
    ("name", "flags", "text", "expected"),
    [
        ("internlm2", [], "<|im_start|><|im_end|>", [1, 92543, 92542]),
        ("internlm2", ["--no-add-special"], "<|im_start|>", [92543]),
        ("glm4", [], "<|user|>Hi", [151331, 151333, 151336, 13041]),
        ("glm4/tokenizer.model", [], "<|user|>Hi", [151336, 13041]),
        ("marian", [], "Bonjour le monde", [7869, 29025, 32333, 43311]),
        ("whisper", ["--preset", "gpt2"], "Hello world", [15947, 1002]),
        ("whisper", [], "Hello world<|endoftext|>", [15947, 1002, 50257]),
    ],
)
def test_published_directories(name, flags, text, expected):
    assert encoded("-t", shared(f"models/{name}"), *flags, "--text", text) == expected


def test_the_class_may_be_named_only_by_the_model_type(tmp_path):
    assert encoded("-t", case("xlm-roberta", tmp_path), "--text", "Hello world") == [0, 35378, 8999, 2]


@pytest.mark.slow
def test_whispers_ranks_and_kimis_pattern_give_the_ids_of_tiktoken(tmp_path):
    texts = [text for text in HARD + udhr_lines() if "<|endoftext|>" not in text]
    ranks = load_tiktoken_bpe(str(shared("models/whisper/multilingual.tiktoken")))
    pattern = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    oracle = tiktoken.Encoding("whisper", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    assert differing(texts, tokcli.load(shared("models/whisper")).encode_batch(texts), map(oracle.encode, texts)) == []

    ranks = load_tiktoken_bpe(str(path := shared("tiktoken/qwen.tiktoken")))
    added = {str(len(ranks) + at): {"content": text, "special": True} for at, text in ((0, "[BOS]"), (7, "[EOT]"))}
    config = {"auto_map": {"AutoTokenizer": ["kimi.TikTokenTokenizer", None]}, "added_tokens_decoder": added}
    ours = tokcli.load(lay_out(tmp_path, {"tiktoken.model": path}, config))
    oracle = tiktoken.Encoding("kimi", pat_str=KIMI, mergeable_ranks=ranks, special_tokens={})
    assert differing(texts, ours.encode_batch(texts), map(oracle.encode, texts)) == []
    assert (ours.encode("[EOT]"), ours.vocab_size) == ([len(ranks) + 7], len(ranks) + 256)


def test_the_first_qwen_normalizes_and_has_extra_tokens(tmp_path):
    lay_out(tmp_path, {"qwen.tiktoken": shared("tiktoken/qwen.tiktoken")}, {"tokenizer_class": "QWenTokenizer"})
    assert tokcli.load(tmp_path).encode("e\u0301<|im_end|><|extra_204|>") == [963, 151645, 151850]
    lay_out(tmp_path, {}, {"tokenizer_class": "OtherTokenizer"})
    assert "qwen.tiktoken to run that file alone" in call("encode", "-t", tmp_path, "--text", "a", status=1).err


@pytest.mark.slow
def test_marians_targets_and_unknown_runs(tmp_path, backend):
    vocab = read_json(shared("models/marian/vocab.json"))
    vocab |= {token: id_ for id_, token in enumerate(("猫", "猫中", "中猫猫", "§~", ">>fra<<"), len(vocab))}
    lay_out(tmp_path, from_shared("models/marian") | {"vocab.json": vocab})
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = ["猫", "a猫b", "猫中", "猫中猫", "中猫猫 猫猫", "猫文", "§~ ~§", "a — b", ">>fra<< Hello", "a</s> b", "<s>"]
    texts += HARD[:300] + udhr_lines()[:: 10 if backend == "native" else 100]
    source = load_pipeline(str(tmp_path))
    assert differing(texts, Tokenizer(source).encode_batch(texts), oracle(texts)["input_ids"]) == []
    target = Tokenizer(pickle.loads(pickle.dumps(target_side(source, None))))
    assert differing(texts, target.encode_batch(texts), oracle(text_target=texts)["input_ids"]) == []
    assert target.decode(target.encode("Hello, world"), skip_special_tokens=True) == "Hello, world"


def test_marian_with_a_vocabulary_for_each_side(tmp_path):
    models = {"source.spm": trained_model(), "target.spm": trained_model(normalization_rule_name="nmt_nfkc_cf")}
    for name, model in (("vocab.json", "source.spm"), ("target_vocab.json", "target.spm")):
        pieces = sentencepiece.SentencePieceProcessor(model_proto=models[model])
        tokens = ["</s>", "<unk>", "<pad>", *sorted(map(pieces.id_to_piece, range(3, len(pieces))))]
        models[name] = {token: id_ for id_, token in enumerate(tokens)}
    lay_out(tmp_path, models, {"tokenizer_class": "MarianTokenizer", "separate_vocabs": True})
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(HARD, text_target=HARD)
    assert tokcli.load(tmp_path).encode_batch(HARD) == expected["input_ids"]
    assert Tokenizer(load_pipeline(str(tmp_path), as_target=True)).encode_batch(HARD) == expected["labels"]
    assert_pairs(tmp_path, transformers.AutoTokenizer.from_pretrained(tmp_path)("the ferry", text_target="a boat"))
    report = tokcli.inspect(tmp_path, corpus=PROSE, text="the ferry", explain=True)["tokenizers"][0]
    with pytest.warns(tokcli.TokcliWarning, match="1 piece of the text became UNK"):
        counted = tokcli.encode_files(PROSE, tmp_path, unit="line", count=True, no_add_special=True)
    assert report["corpora"][0]["tokens"] == counted.tokens


def assert_pairs(directory, expected, lang=None, target_lang=None):
    """The command and the batches encode "the ferry" as a source, and "a boat" as its target."""
    (pair := directory / "pair.tsv").write_text("the ferry\ta boat\n")
    flags = ["--field", 1, "--target-field", 2, *(["--lang", lang, "--target-lang", target_lang] if lang else [])]
    for more in ([], ["--target-tokenizer", directory]):
        row = json.loads(call("encode", pair, "-t", directory, *flags, *more, "--strict").out)
        assert row == {"input_ids": expected["input_ids"], "labels": expected["labels"]}
    (batch,) = tokcli.pair_batches(tokcli.load(directory, lang=lang), pair, batch_size=1, target_lang=target_lang)
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([row["input_ids"]], [row["labels"]])


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize(
    ("name", "settings", "languages"),
    [
        ("nllb", {}, ("fra_Latn", "deu_Latn")),
        ("nllb", {"legacy_behaviour": True}, ("fra_Latn", "deu_Latn")),
        ("mbart", {}, ("fr_XX", "de_DE")),
        ("mbart50", {}, ("fr_XX", "sv_SE")),
    ],
)
def test_each_side_gets_its_language(name, settings, languages, is_whole, tmp_path):
    directory = case(name, tmp_path / "bare", **settings)
    if is_whole:
        transformers.AutoTokenizer.from_pretrained(directory).save_pretrained(directory := tmp_path / "whole")
    oracle = transformers.AutoTokenizer.from_pretrained(directory, src_lang=languages[0], tgt_lang=languages[1])
    expected = oracle("the ferry", text_target="a boat")
    source = load_pipeline(str(directory), lang=languages[0])
    assert encoded("-t", directory, "--lang", languages[0], "--text", "the ferry") == expected["input_ids"]
    for target in (target_side(source, languages[1]), load_pipeline(str(directory), lang=languages[1], as_target=True)):
        assert Tokenizer(target).encode("a boat") == expected["labels"]
    assert_pairs(directory, expected, *languages)
    with pytest.raises(tokcli.UsageError, match="give target_lang"):
        target_side(source, None)
    with pytest.raises(tokcli.UsageError, match=f"no language 'fr'; give target_lang one such as {languages[0]}"):
        target_side(source, "fr")


def test_languages_come_from_the_config_and_the_mask_follows_them(tmp_path):
    config = {"tokenizer_class": "NllbTokenizer", "src_lang": "zul_Latn", "tgt_lang": "ace_Arab"}
    source = load_pipeline(str(lay_out(tmp_path, CASES["nllb"]()[0], config)))
    first = source.model.size
    assert Tokenizer(source).encode("") == [first + 201, 2]
    assert Tokenizer(target_side(source, None)).encode("<mask>") == [first, first + 202, 2]


def test_the_target_side_is_the_source_where_nothing_differs(trained):
    pipeline = load_pipeline(str(trained))
    assert target_side(pipeline, None) is pipeline
    with pytest.raises(tokcli.UsageError, match="target_lang applies only"):
        target_side(pipeline, "fr")


def test_whispers_language_and_task(tmp_path):
    files = from_hub("openai/whisper-tiny", "tokenizer.json")
    config = read_json(hub_file("openai/whisper-tiny", "tokenizer_config.json"))
    lay_out(tmp_path, files, config | {"language": "fr", "task": "translate", "predict_timestamps": True})
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokcli.load(tmp_path).encode("Hi") == oracle("Hi")["input_ids"]
    oracle.set_prefix_tokens(language="de")
    assert tokcli.load(tmp_path, lang="de").encode("Hi") == oracle("Hi")["input_ids"]


BERT_VOCAB = {"vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n"}
RWKV_VOCAB = {"rwkv_vocab_v20230424.txt": b"1 '\\x00' 1\n2 '\\x01' 1\n"}


@pytest.mark.parametrize(
    ("contents", "config", "expected"),
    [
        (BERT_VOCAB | {"config.json": {"model_type": "bert"}}, {"word_tokenizer_type": "mecab"}, "segmenter 'mecab'"),
        (BERT_VOCAB | {"config.json": {"model_type": "bert", "tokenizer_class": "BertJapaneseTokenizer"}}, {}, "MeCab"),
        (
            BERT_VOCAB | {"bpe.codes": b"a b 3\n", "config.json": {"tokenizer_class": "PhobertTokenizer"}},
            None,
            "PhobertTokenizer needs",
        ),
        ({"tokenizer.json": b"{}"}, {"tokenizer_class": "PhobertTokenizer"}, "tokenizer.json to run that file alone"),
        (RWKV_VOCAB, None, "is an RWKV vocabulary"),
        (RWKV_VOCAB, {"auto_map": {"AutoTokenizer": ["a.RwkvTokenizer", None]}}, "the class 'RwkvTokenizer'"),
        ({"vocab.txt": RWKV_VOCAB["rwkv_vocab_v20230424.txt"]}, {}, "is an RWKV vocabulary"),
        ({"vocab.json": {"<pad>": 0}, "config.json": {"model_type": "wav2vec2"}}, {}, "'Wav2Vec2CTCTokenizer'"),
        (
            BERT_VOCAB,
            {"tokenizer_class": "EsmTokenizer"},
            "'EsmTokenizer' from these files; name the rule with --preset",
        ),
        ({"spiece.model": None}, {"tokenizer_class": "PegasusTokenizer"}, "spiece.model to run that file alone"),
        ({"spiece.model": None, "config.json": {"model_type": "xlnet"}}, None, "the model type 'xlnet'"),
        ({"tokenizer.model": None}, {"sp_model_kwargs": {"enable_sampling": True}}, "sp_model_kwargs.enable_sampling"),
        ({"tokenizer.model": None}, {"added_tokens_decoder": {"9": {"content": "<x>"}}}, "gives the id 9 of"),
        ({"tokenizer.model": None}, {"legacy": "false"}, "legacy: expected true or false"),
        ({"sentencepiece.bpe.model": None}, {"model_max_length": 512}, "nothing names the class"),
        ({}, {"tokenizer_class": "T5Tokenizer"}, "nor the spiece.model that T5Tokenizer needs"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(contents, config, expected, tmp_path):
    lay_out(tmp_path, {name: trained_model() if data is None else data for name, data in contents.items()}, config)
    assert expected in call("encode", "-t", tmp_path, "--text", "a", status=1).err


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'\x10\0\0\0\0\0\0\0{"__metadata__":{}}', "a safetensors file"),
        (b"PK\x03\x04" + bytes(30), "a zip archive"),
        (b"\x80\x04\x95" + bytes(30), "a Python pickle"),
        (b"<unk>\t0\n<s>\t0\n", "SentencePiece's listing"),
    ],
)
def test_other_files_are_called_what_they_are(content, expected, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(content)
    assert expected in call("encode", "-t", tmp_path, "--text", "a", status=1).err


def test_a_directorys_files_are_known_by_their_content(tmp_path):
    gguf = shared("llamacpp/ggml-vocab-llama-spm.gguf")
    lay_out(tmp_path / "a", {"codestral-22b.gguf": gguf, "codes.py": b"print(1)\n"})
    assert tokcli.load(tmp_path / "a").encode("Hello") == tokcli.load(gguf).encode("Hello")
    lay_out(tmp_path / "b", {"ranks.bin": shared("tiktoken/r50k_base.tiktoken"), "README.md": b"# A model\n"})
    assert tokcli.load(tmp_path / "b").encode("Hello") == [15496]


@pytest.mark.parametrize("name", ["sentencepiece.bpe.model", "sentence.bpe.model", "spiece.model"])
def test_a_file_that_classes_renumber_stops_without_its_config(name, tmp_path):
    lay_out(tmp_path, {name: trained_model()})
    assert "nothing names the class" in call("encode", "-t", tmp_path, "--text", "a", status=1).err
    expected = sentencepiece.SentencePieceProcessor(model_proto=trained_model()).encode("a boat")
    assert encoded("-t", tmp_path / name, "--text", "a boat", "--strict") == expected
    assert encoded("-t", tmp_path, "--text", "a boat", "--allow-lossy") == expected


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("glm4", "a722d44a3ab801d4866257f0da19d9f66d1912c1a566c33ebfe7528bf648fb2a"),
        ("internlm2", "9329394846d73426c883ab2a6dfc6a28feaa31149bb2d711741a13ecf11b7596"),
    ],
)
def test_a_prefix_from_a_models_own_code_leaves_the_hash_that_manifests_hold(name, stored):
    assert fingerprint(load_pipeline(str(shared(f"models/{name}"))))["sha256"] == stored


def own_code(name, fast=None):
    return {"tokenizer_class": name, "auto_map": {"AutoTokenizer": [f"own.{name}", fast]}}


def test_a_known_prefix_is_added_to_a_tokenizer_json_and_is_saved(trained, tmp_path):
    source = lay_out(tmp_path / "a", {"tokenizer.json": trained}, own_code("ChatGLM4Tokenizer"))
    assert "puts [gMASK] before each text" in call("encode", "-t", source, "--text", "a", status=1).err
    lay_out(source, {}, own_code("ChatGLM4Tokenizer") | {"additional_special_tokens": OWN_CODE["glm4"]})
    expected = [600, 601, *tokcli.load(trained).encode("a boat")]
    assert tokcli.load(source).encode("a boat") == expected
    tokcli.load(source).save(saved := f"{tmp_path}/b/")
    assert transformers.AutoTokenizer.from_pretrained(saved)("a boat")["input_ids"] == expected
    assert fingerprint(load_pipeline(saved)) == fingerprint(load_pipeline(str(source)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [1]), ({"add_bos_token": True}, [1]), ({"add_bos_token": False}, []), ({"add_eos_token": True}, [1, 2])],
)
def test_the_config_can_switch_internlms_prefix(settings, expected, tmp_path):
    lay_out(tmp_path, {"tokenizer.model": trained_model()}, own_code("InternLM2Tokenizer") | settings)
    assert tokcli.load(tmp_path).encode("") == expected


def test_unknown_code_stops_unless_the_files_say_what_it_adds(trained, tmp_path):
    lay_out(tmp_path, {"tokenizer.json": trained}, own_code("NewTokenizer"))
    assert "'NewTokenizer' is the model's own code" in call("encode", "-t", tmp_path, "--text", "a", status=1).err
    expected = tokcli.load(trained).encode("a")
    assert tokcli.load(tmp_path / "tokenizer.json").encode("a") == expected
    for config in (own_code("NewTokenizer", "own.NewTokenizerFast"), own_code("New") | {"add_bos_token": False}):
        assert tokcli.load(lay_out(tmp_path, {}, config)).encode("a") == expected


def test_pairs_stop_where_a_language_was_forgotten(tmp_path):
    directory = case("mbart50", tmp_path / "model")
    (pair := tmp_path / "pair.tsv").write_text("un bateau\ta boat\n")
    command = ("encode", pair, "-t", directory, "--field", 1, "--target-field", 2)
    assert "give --target-lang" in call(*command, "--lang", "fr_XX", status=2).err
    assert "give their language as --lang" in call(*command, "--target-lang", "en_XX", status=2).err
    with pytest.raises(tokcli.UsageError, match="give target_lang"):
        list(tokcli.pair_batches(tokcli.load(directory), pair, batch_size=1))
    for source, target in (("fr_XX", "en_XX"), ("en_XX", "en_XX")):
        oracle = transformers.AutoTokenizer.from_pretrained(directory, src_lang=source, tgt_lang=target)
        assert_pairs(directory, oracle("the ferry", text_target="a boat"), source, target)


def test_another_programs_config_json_does_not_stop_a_tokenizer_json(trained, tmp_path):
    lay_out(tmp_path, {"tokenizer.json": trained, "config.json": b"// settings\n[]"})
    assert tokcli.load(tmp_path).vocab == tokcli.load(tmp_path / "tokenizer.json").vocab == tokcli.load(trained).vocab
