"""Mistral's tekken.json: ranks with their pattern, after a block of special tokens."""

import binascii

from tokcli.errors import TokenizerError, quote
from tokcli.formats.export import Format
from tokcli.formats.text_files import parse_json
from tokcli.formats.tiktoken.ranks import components_for, model_of_ranks
from tokcli.pipeline.added_tokens import AddedToken
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.dialect import Dialect
from tokcli.pipeline.presets import TEKKEN_PATTERN
from tokcli.pipeline.spec import Spec, checked_id, refuse
from tokcli.text.byte_alphabet import ALPHABET
from tokcli.text.pattern_syntax import Parser

# Files up to version 7 may leave their special tokens to mistral-common, which has these.
_EARLY_SPECIALS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_ROLES = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>"}


def read_tekken(data: bytes) -> Definition:
    """As in mistral-common, text that spells a special token stays text, and no BOS is added."""
    spec = Spec(parse_json(data), "")
    config, entries = spec.child("config"), spec.get("vocab", list)
    first, size = (
        checked_id(config.get(key, int), config.path_of(key))
        for key in ("default_num_special_tokens", "default_vocab_size")
    )
    if not first < size <= first + len(entries):
        refuse(config.path_of("default_vocab_size"), f"{size:,} does not fit a list of {len(entries):,} ranks")
    ranks: dict[str, int] = {}
    for rank, entry in enumerate(entries[: size - first]):
        try:
            token = binascii.a2b_base64(entry["token_bytes"], strict_mode=True).decode("latin-1").translate(ALPHABET)
            if entry["rank"] != rank or ranks.setdefault(token, first + rank) != first + rank:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            refuse(f"vocab[{rank}]", f"{quote(entry)} is not a new token in base64 with this rank")
    specials = _special_tokens(spec, config, first)
    if clash := next((token for token in specials if token in ranks), None):
        raise TokenizerError(
            f"{quote(clash)} is both special and ordinary, which tokcli cannot run; use mistral-common"
        )
    model = model_of_ranks(ranks)
    pattern = Parser(config.get("pattern", str), fancy=True).respell()
    return Definition(
        model.with_vocab({token: id_ for id_, token in enumerate(specials)} | ranks),
        components_for(pattern, is_known_whole=pattern == TEKKEN_PATTERN),
        tuple(map(AddedToken, specials)),
        {role: token if token in specials else None for role, token in _ROLES.items()},
        dialect=Dialect(False, keeps_split=True),
    )


def _special_tokens(spec: Spec, config: Spec, count: int) -> list[str]:
    if spec.value.get("special_tokens") is None and config.get("version", str) in _EARLY_VERSIONS:
        tokens = _EARLY_SPECIALS.split()
    else:
        tokens = [entry.get("token_str", str) for entry in spec.children("special_tokens")]
    tokens += [f"<SPECIAL_{id_}>" for id_ in range(len(tokens), count)]
    if not len(set(tokens)) == len(tokens) == count:
        refuse("special_tokens", f"these are not {count:,} different tokens or fewer")
    return tokens


TEKKEN = Format(read_tekken)
