"""The classes that tokcli can run without a tokenizer.json, and what each assumes where its config is silent."""

from typing import NamedTuple

GENERIC = "PreTrainedTokenizerFast"  # it runs a tokenizer.json as it stands, in transformers 4 and 5


class TokenizerClass(NamedTuple):
    """What one of transformers' tokenizer classes reads and assumes."""

    family: str  # classes of one family give the same ids
    file: str  # the file that holds the vocabulary; ByT5 has none
    roles: dict[str, str]
    padding_side: str = "right"
    has_type_ids: bool = False
    own_prefix: tuple[str, ...] = ()  # what a model's own code puts before each text, which none of its files says


def _roles(**tokens: str) -> dict[str, str]:
    return tokens


_END = "<|endoftext|>"
_GPT = _roles(bos=_END, eos=_END, unk=_END)
_LLAMA = _roles(bos="<s>", eos="</s>", unk="<unk>")
_T5 = _roles(eos="</s>", unk="<unk>", pad="<pad>")
_FAIRSEQ = _roles(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_BERT = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_DEBERTA = _BERT | _roles(bos="[CLS]", eos="[SEP]")
_FAIRSEQ_FILE = "sentencepiece.bpe.model"

# The keys are the names of the classes, without "Tokenizer" and "Fast".
CLASSES = {
    "Albert": TokenizerClass("albert", "spiece.model", _DEBERTA | _roles(unk="<unk>", pad="<pad>"), has_type_ids=True),
    **dict.fromkeys(
        ("Bert", "ConvBert", "Electra", "MobileBert", "SqueezeBert"),
        TokenizerClass("bert", "vocab.txt", _BERT, has_type_ids=True),
    ),
    "ByT5": TokenizerClass("byt5", "", _T5),
    "ChatGLM4": TokenizerClass("glm4", "tokenizer.model", {}, "left", own_prefix=("[gMASK]", "<sop>")),
    "CLIP": TokenizerClass("clip", "merges.txt", _roles(bos="<|startoftext|>", eos=_END, unk=_END, pad=_END)),
    "DebertaV2": TokenizerClass("deberta", "spm.model", _DEBERTA, has_type_ids=True),
    "DistilBert": TokenizerClass("bert", "vocab.txt", _BERT),
    "Gemma": TokenizerClass(
        "gemma", "tokenizer.model", _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>"), "left"
    ),
    **dict.fromkeys(("GPT2", "CodeGen"), TokenizerClass("gpt2", "merges.txt", _GPT)),
    **dict.fromkeys(
        ("InternLM", "InternLM2"), TokenizerClass("internlm2", "tokenizer.model", _LLAMA, own_prefix=("<s>",))
    ),
    "Llama": TokenizerClass("llama", "tokenizer.model", _LLAMA, "left"),
    "Marian": TokenizerClass("marian", "source.spm", _T5),
    "MBart": TokenizerClass("mbart", _FAIRSEQ_FILE, _FAIRSEQ),
    "MBart50": TokenizerClass("mbart50", _FAIRSEQ_FILE, {role: _FAIRSEQ[role] for role in _FAIRSEQ if role != "bos"}),
    "MPNet": TokenizerClass("mpnet", "vocab.txt", _FAIRSEQ | _roles(unk="[UNK]")),
    "Nllb": TokenizerClass("nllb", _FAIRSEQ_FILE, _FAIRSEQ),
    **dict.fromkeys(("PreTrained", "TokenizersBackend"), TokenizerClass("generic", "tokenizer.model", {})),
    "QWen": TokenizerClass("qwen", "qwen.tiktoken", {}),
    "Qwen2": TokenizerClass("qwen2", "merges.txt", _roles(eos=_END, unk=_END, pad=_END)),
    **dict.fromkeys(("Roberta", "Bart", "LED", "Longformer"), TokenizerClass("roberta", "merges.txt", _FAIRSEQ)),
    **dict.fromkeys(("T5", "MT5"), TokenizerClass("t5", "spiece.model", _T5)),
    "TikToken": TokenizerClass("kimi", "tiktoken.model", {}),
    "Whisper": TokenizerClass("whisper", "merges.txt", _GPT),
    "XLM": TokenizerClass("xlm", "merges.txt", {}, has_type_ids=True),
    "XLMRoberta": TokenizerClass("xlm-roberta", _FAIRSEQ_FILE, _FAIRSEQ),
}

# These families mark a text's language with a token in the template.
TRANSLATING = ("mbart", "mbart50", "nllb")
WITH_LANGUAGE_TOKENS = (*TRANSLATING, "whisper")

# tokcli runs these only from a tokenizer.json. They need no other file, so a saved directory can keep them.
FROM_JSON_ONLY = (
    *("Barthez", "BigBird", "Blenderbot", "Bloom", "Camembert", "CodeLlama", "Cohere", "Deberta", "DPRContextEncoder"),
    *("DPRQuestionEncoder", "DPRReader", "FNet", "Funnel", "GPTNeoX", "Herbert", "LayoutLM", "LayoutLMv2"),
    *("LayoutLMv3", "LayoutXLM", "Lxmert", "MarkupLM", "Mvp", "Nougat", "OpenAIGPT", "Pegasus", "Qwen3_5", "Reformer"),
    *("RemBert", "SeamlessM4T", "Splinter", "Udop", "XGLM", "XLNet"),
)

# These classes are written in Python, and do not read a tokenizer.json even where there is one.
NEEDS = {
    "Bartpho": "its own dictionary over SentencePiece",
    "BertJapanese": "a Japanese word segmenter such as MeCab",
    "Bertweet": "its own BPE and tweet normalizer",
    "BioGpt": "Moses with its own settings",
    "Cpm": "the jieba word segmenter",
    "Flaubert": "Moses with its own settings",
    "FSMT": "Moses with its own settings",
    "Phobert": "its own BPE over segmented Vietnamese",
    "RoFormer": "the jieba word segmenter",
}

_MODEL_TYPES = {
    "Albert": "albert",
    "Bart": "bart",
    "Bert": "bert ernie megatron-bert",
    "BertJapanese": "bert-japanese",
    "ByT5": "byt5",
    "ChatGLM4": "chatglm",
    "CLIP": "clip",
    "CodeGen": "codegen",
    "ConvBert": "convbert",
    "DebertaV2": "deberta-v2",
    "DistilBert": "distilbert",
    "Electra": "electra",
    "Gemma": "gemma gemma2 gemma3 gemma3_text",
    "GPT2": "gpt2 gpt_neo gptj opt",
    "InternLM2": "internlm internlm2",
    "LED": "led",
    "Llama": "llama mistral mistral3 mixtral",
    "Longformer": "longformer",
    "Marian": "marian",
    "MBart": "mbart",
    "MobileBert": "mobilebert",
    "MPNet": "mpnet",
    "Nllb": "nllb nllb-moe",
    "Phobert": "phobert",
    "Qwen2": "qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_vl",
    "Roberta": "roberta",
    "SqueezeBert": "squeezebert",
    "T5": "t5 mt5",
    "Wav2Vec2CTC": "wav2vec2 hubert",
    "Whisper": "whisper",
    "XLM": "xlm",
    "XLMRoberta": "xlm-roberta",
}
CLASS_OF_MODEL_TYPE = {kind: f"{name}Tokenizer" for name, kinds in _MODEL_TYPES.items() for kind in kinds.split()}


def short_name(name: object) -> str:
    return str(name).removesuffix("Fast").removesuffix("Tokenizer")


def class_named(name: object) -> TokenizerClass | None:
    return CLASSES.get(short_name(name))


def family_of(name: object) -> str | None:
    known = class_named(name)
    return known.family if known else None
