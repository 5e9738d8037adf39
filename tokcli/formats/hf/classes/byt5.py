"""ByT5, which has no vocabulary file: three special tokens, then a token for each byte, then the sentinels."""

from array import array
from dataclasses import replace

from tokcli.formats.hf.classes.from_sentencepiece import with_extra_ids
from tokcli.formats.hf.classes.overrides import with_class_template
from tokcli.formats.hf.config import Config
from tokcli.models.bpe import Bpe
from tokcli.pipeline.added_tokens import AddedToken
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.presets import bytes_split_by
from tokcli.text.byte_alphabet import ALPHABET


def byt5_definition(config: Config) -> Definition:
    config, _ = with_extra_ids(config.with_class_roles(), 125)
    first = [config.role_tokens.get(role) or AddedToken(f"<{role}>") for role in ("pad", "eos", "unk")]
    # The class lets a token that is given as plain text take in the spaces around it.
    first = [
        token._replace(lstrip=True, rstrip=True) if token == AddedToken(token.content) else token for token in first
    ]
    vocab = {token: id_ for id_, token in enumerate((*(token.content for token in first), *ALPHABET))}
    # With no merges, a split changes no id, and it lets words be cached.
    definition = Definition(Bpe(vocab, array("I")), bytes_split_by(None), tuple(first))
    return replace(with_class_template(config.apply(definition), "byt5"), departs_from_class=True)
