"""Model directories with no tokenizer.json: published ones, and small ones where none can be had."""

import io
import shutil
from functools import cache

import sentencepiece
from hard_text import hard_strings
from support import CODE, PROSE, hub_file, read_json, shared, write_json

HARD = hard_strings(1500)


@cache
def udhr_lines():
    paths = sorted(shared("udhr").glob("*.txt"))
    return [line for path in paths for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def differing(texts, ours, theirs):
    return [text for text, left, right in zip(texts, ours, theirs, strict=True) if left != right]


@cache
def trained_model(**options):
    output = io.BytesIO()
    lines = iter((PROSE.read_text(encoding="utf-8") + CODE.read_text(encoding="utf-8")).splitlines())
    options = {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=output, vocab_size=700, hard_vocab_limit=False, minloglevel=2, **options
    )
    return output.getvalue()


def lay_out(directory, contents, config=None):
    """`contents` has bytes, a path or a JSON value for each file name."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in (contents | ({} if config is None else {"tokenizer_config.json": config})).items():
        (directory / name).parent.mkdir(exist_ok=True)
        if isinstance(content, bytes):
            (directory / name).write_bytes(content)
        elif isinstance(content, dict):
            write_json(directory / name, content)
        else:
            shutil.copyfile(content, directory / name)
    return directory


def from_hub(repository, *names):
    return {name: hub_file(repository, name) for name in names}


def from_shared(folder):
    return {path.name: path for path in shared(folder).iterdir()}


def mistral(directory, **settings):
    config = read_json(shared("mistral/tokenizer_config.json")) | settings
    return lay_out(directory, {"tokenizer.model": shared("mistral/tokenizer.model.v1")}, config)


def _gemma():
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    rules = {"normalization_rule_name": "identity", "add_dummy_prefix": False, "remove_extra_whitespaces": False}
    symbols = ("<mask>", "<start_of_turn>", "<end_of_turn>", "\n", "\t")
    return trained_model(model_type="bpe", byte_fallback=True, user_defined_symbols=symbols, **ids, **rules)


def _deberta():
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    return trained_model(**ids, pad_piece="[PAD]", bos_piece="[CLS]", eos_piece="[SEP]", unk_piece="[UNK]")


def _nllb_config():
    languages = ["ace_Arab", "deu_Latn", "eng_Latn", "fra_Latn"]
    first = sentencepiece.SentencePieceProcessor(model_proto=trained_model(model_type="bpe")).vocab_size() + 1
    added = {str(id_): {"content": token, "special": True} for id_, token in enumerate(languages, first)}
    return {"tokenizer_class": "NllbTokenizer", "additional_special_tokens": languages, "added_tokens_decoder": added}


_CONFIGS = ("config.json", "tokenizer_config.json")
_FAIRSEQ = "sentencepiece.bpe.model"
# For each case, a function that returns the files, and the config unless it is among them.
CASES = {
    "albert": lambda: (from_hub("albert/albert-base-v2", "spiece.model", *_CONFIGS),),
    "bert": lambda: (from_hub("google-bert/bert-base-multilingual-cased", "vocab.txt", *_CONFIGS),),
    "byt5": lambda: ({}, {"tokenizer_class": "ByT5Tokenizer"}),
    "clip": lambda: (from_shared("clip"),),
    "deberta": lambda: ({"spm.model": _deberta(), "config.json": {"model_type": "deberta-v2"}},),
    "gemma": lambda: ({"tokenizer.model": _gemma()}, {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}),
    "glm4": lambda: (from_shared("models/glm4"),),
    "gpt2": lambda: (from_hub("openai-community/gpt2", "vocab.json", "merges.txt", *_CONFIGS),),
    "internlm2": lambda: (from_shared("models/internlm2"),),
    "llama": lambda: (
        {"tokenizer.model": shared("mistral/tokenizer.model.v1")},
        read_json(shared("mistral/tokenizer_config.json")),
    ),
    "marian": lambda: (from_shared("models/marian"),),
    "mbart": lambda: ({_FAIRSEQ: trained_model()}, {"tokenizer_class": "MBartTokenizer"}),
    "mbart50": lambda: ({_FAIRSEQ: trained_model()}, {"tokenizer_class": "MBart50Tokenizer"}),
    "mpnet": lambda: (
        from_hub("sentence-transformers/all-mpnet-base-v2", "vocab.txt", "special_tokens_map.json", *_CONFIGS),
    ),
    "nllb": lambda: ({_FAIRSEQ: trained_model(model_type="bpe")}, _nllb_config()),
    "qwen2": lambda: (
        {name: shared(f"qwen2.5/{name}") for name in ("vocab.json", "merges.txt")} | from_shared("models/qwen3-asr"),
    ),
    "roberta": lambda: (from_hub("FacebookAI/roberta-base", "vocab.json", "merges.txt", *_CONFIGS),),
    "t5": lambda: (from_hub("google-t5/t5-small", "spiece.model", *_CONFIGS),),
    "whisper": lambda: (from_hub("openai/whisper-tiny", "vocab.json", "merges.txt", "added_tokens.json", *_CONFIGS),),
    "xlm-roberta": lambda: (from_hub("FacebookAI/xlm-roberta-base", _FAIRSEQ, "config.json"),),
    "yi": lambda: (from_shared("models/yi"),),
}


def case(name, directory, **settings):
    lay_out(directory, *CASES[name]())
    if settings:
        path = directory / "tokenizer_config.json"
        write_json(path, (read_json(path) if path.exists() else {}) | settings)
    return directory
