"""One language's dictionary over a shared subword tokenizer: the same tokens, with ids of its own."""

import re

from tokcli.core.errors import TokenizerError, UsageError, flag, quote, stop
from tokcli.engine.models.base import WordLevel
from tokcli.engine.models.bpe import WORD_END
from tokcli.engine.pipeline.added_tokens import AddedToken
from tokcli.engine.pipeline.definition import DICTIONARY_LANGUAGE, Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import Spec
from tokcli.formats import fairseq
from tokcli.formats.loading import load_pipeline, with_language
from tokcli.formats.registry import is_json
from tokcli.formats.text_files import naming, parse_json, read_utf8
from tokcli.formats.tokenizer_json import checked_vocab
from tokcli.storage import files

# The most certain spellings come first: a bare word may also be an ordinary token.
_NAMES = {
    "pad": ("<pad>", "[PAD]", "<PAD>", "<blank>", "PAD"),
    "unk": ("<unk>", "[UNK]", "<UNK>", "UNK"),
    "bos": ("<s>", "<bos>", "<sos>", "[BOS]", "<BOS>", "<SOS>", "[CLS]", "BOS", "SOS"),
    "eos": ("</s>", "<eos>", "[EOS]", "<EOS>", "[SEP]", "EOS"),
}
_FILLER = re.compile(r"madeupword[0-9]{4}")  # fairseq's, up to a multiple of 8
# The share of a dictionary's tokens that its tokenizer may lack. Another tool's list may serve two tokenizers.
_FOREIGN_IN_TRAINED, _FOREIGN_IN_LISTS = 0.01, 0.5


def with_dictionary(base: Pipeline, dictionary: str | Pipeline) -> Pipeline:
    """Return a pipeline that finds the base's tokens and gives the dictionary's ids, with no template around them."""
    if base.base:
        raise UsageError("this tokenizer has a dictionary already, as Marian's have; start from the one without it")
    name = dictionary if isinstance(dictionary, str) else "the dictionary"
    read = _read(dictionary, base) if isinstance(dictionary, str) else dictionary
    vocab, roles, specials = _parts(read) if isinstance(read, Pipeline) else read
    splitter = _in_its_language(base.definition, read, name) if isinstance(read, Pipeline) else base.definition
    roles = {role: next((n for n in names if n in vocab), None) for role, names in _NAMES.items()} | roles
    specials = {*specials, *filter(None, roles.values())} & vocab.keys()
    if len(set(vocab.values())) < len(vocab):
        seen: dict[int, str] = {}
        token = next(token for token, id_ in vocab.items() if seen.setdefault(id_, token) != token)
        raise TokenizerError(f"{name}: {quote(seen[vocab[token]])} and {quote(token)} have the same id; mend it")
    most_foreign = _FOREIGN_IN_TRAINED if isinstance(read, Pipeline) else _FOREIGN_IN_LISTS
    renumbering = _renumbering(base, vocab, specials, name, most_foreign)
    added = [AddedToken(token) for token in sorted(specials, key=vocab.__getitem__)]
    added += [token for token in base.added.values() if token.content in vocab and token.content not in specials]
    model = WordLevel(vocab, roles["unk"])
    components = {"decoder": base.components["decoder"]}
    definition = Definition(model, components, tuple(added), roles, base=splitter, renumbering=renumbering)
    return Pipeline(definition, literal_special=base.literal_special)


def _in_its_language(base: Definition, dictionary: Pipeline, name: str) -> Definition:
    """Moses splits each language in its own way, so a dictionary holds the tokens of one language's rules."""
    lang = dictionary.definition.settings.get(DICTIONARY_LANGUAGE)
    if not (lang and base.segmenter) or lang == base.lang:
        return base
    if base.lang:
        problem = f"{name} was made with {flag('--lang', lang)}, and would lack tokens of {flag('--lang', base.lang)}"
        stop(f"{problem}; leave the flag out, or name that language's dictionary", TokenizerError)
        return base
    return with_language(base, lang, name)


def _renumbering(
    base: Pipeline, vocab: dict[str, int], specials: set[str], name: str, most_foreign: float
) -> dict[int, int]:
    """A word of the text that happens to be spelled like one of the dictionary's special tokens is unknown."""
    renumbering, foreign = {}, []
    for token, id_ in vocab.items():
        base_id = base.token_to_id(token)
        if base_id is not None and (token not in specials or base_id in base.special_ids):
            renumbering[base_id] = id_
        elif token not in specials and not _FILLER.fullmatch(token):
            foreign.append(token)
    if len(foreign) > most_foreign * (len(foreign) + len(renumbering)):
        stop(
            f"{name}: the tokenizer lacks {len(foreign):,} of its {len(vocab):,} tokens, such as {quote(foreign[0])}; "
            f"check that {flag('-t')} names the one that it was made for",
            TokenizerError,
        )
    return renumbering


def _parts(dictionary: Pipeline) -> tuple[dict[str, int], dict[str, str | None], set[str]]:
    vocab = {token: id_ for id_, token in dictionary.tokens.items()}
    ids = {role: dictionary.role_id(role) for role in _NAMES}
    roles: dict[str, str | None] = {role: dictionary.tokens[id_] for role, id_ in ids.items() if id_ is not None}
    return vocab, roles, {dictionary.tokens[id_] for id_ in dictionary.special_ids}


def _read(path: str, base: Pipeline) -> Pipeline | tuple[dict[str, int], dict[str, str | None], set[str]]:
    if not files.is_directory(path):
        with naming(path):
            data = read_utf8(path)
            if not is_json(path, data):
                return _respelled(fairseq.read_fairseq(data), base), fairseq.ROLES, set()
            document = Spec(parse_json(data), "").value
            if not isinstance(document.get("model"), dict):
                return _respelled(checked_vocab(document, ""), base), {}, set()
    return load_pipeline(path)


def _respelled(vocab: dict[str, int], base: Pipeline) -> dict[str, int]:
    """fairseq's symbols are what the tokenizer printed: `lo@@ wer` for `lo wer</w>`, and for GPT-2 its ids."""
    names = {name for names in _NAMES.values() for name in names}
    symbols = [token for token in vocab if token not in names and not _FILLER.fullmatch(token)]
    spellings = {}
    if any(token.endswith(WORD_END) for token in base.model.vocab) and not any(WORD_END in s for s in symbols):
        spellings = {s: s.removesuffix("@@") if s.endswith("@@") else s + WORD_END for s in symbols}
    elif base.is_byte_level and all(re.fullmatch("[0-9]{1,8}", s) and int(s) in base.tokens for s in symbols):
        spellings = {symbol: base.tokens[int(symbol)] for symbol in symbols}
    spellings = {symbol: new for symbol, new in spellings.items() if new not in names or new not in vocab}
    return {spellings.get(token, token): id_ for token, id_ in vocab.items()}
