"""Marian: a SentencePiece model for each side finds the pieces, and vocab.json gives them their ids."""

import os
import re
from dataclasses import replace

from tokcli.errors import TokenizerError
from tokcli.formats.hf.classes.from_sentencepiece import refuse_sampling
from tokcli.formats.hf.classes.overrides import added_ids, with_class_template
from tokcli.formats.hf.classes.pipelines import metaspace
from tokcli.formats.hf.config import Config
from tokcli.formats.hf.model_json import checked_vocab
from tokcli.formats.sentencepiece import pieces as sp
from tokcli.formats.sentencepiece.model_file import read_pieces
from tokcli.formats.text_files import naming, parse_json, read_utf8
from tokcli.models.unigram import Unigram
from tokcli.models.word_level import WordLevel
from tokcli.pipeline.added_tokens import AddedToken
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.dialect import Dialect
from tokcli.pipeline.spec import Spec

FILES = ("source.spm", "target.spm", "vocab.json", "target_vocab.json")
_LANGUAGE = re.compile(">>.+<<")


def read_marian(directory: str, config: Config) -> Definition:
    """Return the source side. It keeps the files, from which the target side is made and the tokenizer is saved."""
    contents = {}
    for name in FILES[: 3 + config.switch("separate_vocabs", False)]:
        with naming(os.path.join(directory, name)):
            contents[name] = read_utf8(os.path.join(directory, name))
    with naming(directory):
        refuse_sampling(config)
        config = config.with_class_roles()
        model = _vocabulary(contents, "vocab.json", config.roles.get("unk"))
        definition = config.apply(Definition(model, {"decoder": metaspace("always")}, files=tuple(contents.items())))
        return _with_pieces(with_class_template(definition, "marian"), "source.spm")


def marian_target(source: Definition) -> Definition:
    if "target_vocab.json" in (contents := dict(source.files)):
        model = _vocabulary(contents, "target_vocab.json", source.model.unk_token)
        source = with_class_template(replace(source, model=model), "marian")
    return _with_pieces(source, "target.spm")


def _vocabulary(contents: dict[str, bytes], name: str, unk_token: str | None) -> WordLevel:
    with naming(name):
        vocab = checked_vocab(Spec(parse_json(contents[name]), "").value, "")
        if unk_token not in vocab:
            raise TokenizerError("it has no unknown token, which Marian needs; download it again")
        return WordLevel(vocab, unk_token)


def _with_pieces(definition: Definition, name: str) -> Definition:
    vocab = definition.model.vocab
    with naming(name):
        pieces, _ = read_pieces(dict(definition.files)[name])
        base = sp.to_definition(pieces, pieces.types.index(sp.UNKNOWN))
    model, strays = base.model, list[str]()
    if isinstance(model, Unigram) and not model.byte_fallback:
        # SentencePiece hands on a run of unknown characters as its text, which may be a piece of the other side.
        alphabet = {text for text in pieces.of_type(sp.NORMAL, sp.USER_DEFINED) if len(text) == 1}
        strays = [token for token in vocab if token and alphabet.isdisjoint(token) and token not in model.vocab]
        model = model.with_fallbacks(strays)
    languages = [AddedToken(token, special=False) for token in vocab if _LANGUAGE.fullmatch(token)]
    controls = tuple(pieces.of_type(sp.UNKNOWN, sp.CONTROL))
    base = replace(
        base,
        model=model,
        added_tokens=(*definition.added_tokens, *languages),
        dialect=Dialect(True, tuple(pieces.of_type(sp.USER_DEFINED)), hidden=controls, strays=tuple(strays)),
        literal_special=definition.literal_special,
    )
    ids = vocab | added_ids(definition)
    renumbering = {id_: ids[token] for token, id_ in (model.vocab | added_ids(base)).items() if token in ids}
    return replace(definition, base=base, renumbering=renumbering)
