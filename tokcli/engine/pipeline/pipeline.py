"""A definition, checked and turned into steps."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial

from tokcli.core.errors import InputError, UsageError, flag, quote
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.added_tokens import AddedToken, FindTokens, assign_ids
from tokcli.engine.pipeline.decoder_steps import Verbatim
from tokcli.engine.pipeline.decoders import Decoder
from tokcli.engine.pipeline.definition import COMPONENTS, Definition
from tokcli.engine.pipeline.normalizers import normalizer_steps
from tokcli.engine.pipeline.post_processors import Template
from tokcli.engine.pipeline.pre_tokenizers import pre_tokenizer_steps
from tokcli.engine.pipeline.spec import Spec, refuse
from tokcli.engine.pipeline.steps import ByteLevel, Piece, Step, run_steps
from tokcli.engine.text.byte_alphabet import ALPHABET

_CONVENTIONAL_NAMES = {
    "bos": ("<|begin_of_text|>", "<|startoftext|>", "<bos>", "<s>", "[CLS]", "[BOS]", "<|endoftext|>"),
    "eos": ("<|end_of_text|>", "<eos>", "</s>", "[SEP]", "[EOS]", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]", "<|pad|>", "<|padding|>"),
    "unk": ("<unk>", "[UNK]", "<|unk|>"),
    "mask": ("<mask>", "[MASK]"),
    "cls": ("[CLS]",),
    "sep": ("[SEP]",),
}
DOCUMENT_ENDS = _CONVENTIONAL_NAMES["eos"]
ROLES = ("bos", "eos", "pad", "unk", "mask")


class Pipeline:
    """A tokenizer that is ready to run: its steps, its model, its template and its decoder."""

    def __init__(
        self, definition: Definition, *, literal_special: bool = False, allowed: frozenset[str] | None = None
    ) -> None:
        """With `literal_special`, text that spells a special token is encoded as ordinary text, unless it is `allowed`.

        Allowed tokens are found even where the tokenizer's own library looks for none.
        """
        self.definition, self.allowed = definition, allowed
        self.literal_special = literal_special = literal_special or definition.literal_special
        base = definition.base
        self.base: Pipeline | None = Pipeline(base, literal_special=literal_special, allowed=allowed) if base else None
        self.added = assign_ids(definition.added_tokens, definition.model)
        self.special_ids = frozenset(id_ for id_, token in self.added.items() if token.special)
        specials = [self.added[id_].content for id_ in self.special_ids]
        self.model = definition.model.hiding(definition.model.within_reach(specials) if literal_special else ())

        components = definition.components
        specs = {name: Spec(components[name], name) for name in COMPONENTS if components.get(name) is not None}
        self.normalizer = normalizer_steps(specs["normalizer"]) if "normalizer" in specs else []
        splitter = pre_tokenizer_steps(specs["pre_tokenizer"]) if "pre_tokenizer" in specs else []
        self.steps: list[Step] = [
            *self._finder(normalized=False),
            *self.normalizer,
            *self._finder(normalized=True),
            *splitter,
            *([definition.segmenter] if definition.segmenter else []),
        ]
        if (dialect := definition.dialect) and dialect.keeps_split:
            self.model = dialect.hiding(definition.model, specials)
            self.steps = self.steps if dialect.finds_special_tokens else [*self.normalizer, *splitter]
        elif dialect:
            self.model = dialect.model(definition.model, specials)
            self.steps = dialect.normalizer(self.normalizer, self.model)
            self.steps += [] if dialect.finds_special_tokens else dialect.symbol_finder(self.model)
        if dialect and (not dialect.keeps_split if dialect.finds_special_tokens else allowed is not None):
            found = (entry for entry in self.added.items() if entry[1].special or dialect.finds_special_tokens)
            self.steps[:0] = self._finding({token.content: (id_, token) for id_, token in found})
        self.template = Template.read(specs["post_processor"]) if "post_processor" in specs else Template()
        self.decoder = Decoder(specs.get("decoder"))
        # Every field spelled out, and in today's spelling.
        self.components = {name: specs[name].written if name in specs else None for name in COMPONENTS}

    def __reduce__(self) -> tuple[Callable[[], "Pipeline"], tuple[()]]:
        return partial(Pipeline, self.definition, literal_special=self.literal_special, allowed=self.allowed), ()

    @cached_property
    def vocab_size(self) -> int:
        """This is one more than the largest id."""
        before, after = self.template.around(add_special=True)
        return max(self.model.largest_id, *self.added, *before, *after, -1) + 1

    @cached_property
    def tokens(self) -> dict[int, str]:
        return self.model.tokens | {id_: token.content for id_, token in self.added.items()}

    @cached_property
    def decoder_inputs(self) -> dict[int, str]:
        return self.model.tokens | {id_: self._decoder_input(id_, token) for id_, token in self.added.items()}

    @property
    def is_byte_level(self) -> bool:
        return any(isinstance(step, ByteLevel) for step in self.steps)

    @property
    def finds_special_tokens(self) -> bool:
        """This says whether text becomes every special token that it spells."""
        dialect = self.splitter.definition.dialect
        return not self.splitter.literal_special and (dialect is None or dialect.finds_special_tokens)

    @property
    def carries_bytes(self) -> bool:
        """This says whether bytes that are not UTF-8 can be encoded."""
        if self.base:
            return self.base.carries_bytes
        if self.is_byte_level:
            return None not in map(self.model.id_of, ALPHABET)
        return self.model.byte_fallback and None not in self.model.byte_ids()

    @property
    def splitter(self) -> "Pipeline":
        """This is the pipeline that turns text into tokens: this one, unless it is a dictionary."""
        return self.base or self

    def renumbered(self, base_id: int) -> int:
        id_ = self.definition.renumbering.get(base_id)
        return self.model.require_unk_id(self.splitter.tokens[base_id]) if id_ is None else id_

    @property
    def as_in_hf(self) -> "Pipeline":
        return Pipeline(replace(self.definition, dialect=None)) if self.definition.dialect else self

    def token_bytes(self, ids: Iterable[int] | None = None) -> dict[int, bytes]:
        """Return what each token stands for in the middle of a text."""
        inputs, spell = self.decoder_inputs, self.decoder.spell_alone
        return {id_: spell(inputs[id_]) for id_ in (inputs if ids is None else ids)}

    def token_to_id(self, token: str) -> int | None:
        return self._added_ids[token] if token in self._added_ids else self.model.id_of(token)

    def with_roles(self, roles: dict[str, str]) -> "Pipeline":
        for role, token in roles.items():
            if self.token_to_id(token) is None:
                raise UsageError(f"{role_flag(role)} {quote(token)} is not in the vocabulary; name one of its tokens")
        definition = replace(self.definition, roles=self.definition.roles | roles)
        return Pipeline(definition, literal_special=self.literal_special, allowed=self.allowed) if roles else self

    def role_id(self, role: str) -> int | None:
        if role in self.definition.roles:
            token = self.definition.roles[role]
            return None if token is None else self.token_to_id(token)
        if role == "unk" and self.model.unk_id is not None:
            return self.model.unk_id
        names = _CONVENTIONAL_NAMES.get(role, ())
        # A model token may be named <s> by chance, so it counts only where no token is added at all.
        known = self._added_ids or self.model.vocab
        return next((known[name] for name in names if name in known), None)

    def required_role(self, role: str, named: str) -> int:
        id_ = self.role_id(role)
        if id_ is None:
            raise UsageError(f"this tokenizer has no {role.upper()} token for {named}; name one with {role_flag(role)}")
        return id_

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self.added.items()}

    def _spelling(self, token: AddedToken) -> str:
        if not token.normalized:
            return token.content
        return "".join(piece.text for piece in run_steps(self.normalizer, Piece(token.content)))

    def _finder(self, *, normalized: bool) -> list[Step]:
        tokens = {self._spelling(t): (id_, t) for id_, t in self.added.items() if t.normalized == normalized}
        if "" in tokens:  # HF would find it between all characters, or crash
            content = quote(tokens[""][1].content)
            refuse("added_tokens", f"the normalizer leaves nothing of {content}", 'set its "normalized" to false')
        return self._finding(tokens)

    def _finding(self, tokens: dict[str, tuple[int, AddedToken]]) -> list[Step]:
        for spelling, (id_, token) in tokens.items():
            if token.content in (self.allowed or ()):  # It is found as an ordinary added token is.
                tokens[spelling] = id_, token._replace(special=False)
        return [FindTokens(tokens, literal_special=self.literal_special)] if tokens else []

    def _decoder_input(self, id_: int, token: AddedToken) -> str:
        if self.base and (base_id := self.base.token_to_id(token.content)) is not None:
            return self.base.decoder_inputs[base_id]
        spelling = self._spelling(token)
        if spelling != token.content and spelling.endswith(token.content):
            return spelling  # it takes in the space before it, as "▁<y>" does, and must give it back
        if not token.special and self._model_can_produce(id_, token.content):
            return token.content  # the id may as well stand for the text that the model spells so
        return Verbatim(token.content)

    def _model_can_produce(self, id_: int, token: str) -> bool:
        if token not in self.model.vocab:
            return False
        try:
            return not isinstance(self.model, Bpe) or self.model.tokenize(token)[:1] == [(id_, 0, len(token))]
        except InputError:
            return False


def role_flag(role: str) -> str:
    return flag(f"--{role}-token")
