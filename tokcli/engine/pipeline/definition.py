"""A tokenizer as plain data: what the file formats read and write, and what gets pickled."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tokcli.engine.models.base import Model
from tokcli.engine.pipeline.added_tokens import AddedToken
from tokcli.engine.pipeline.spec import Json
from tokcli.engine.pipeline.steps import Step

if TYPE_CHECKING:
    from tokcli.engine.pipeline.dialect import Dialect

COMPONENTS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
# These are keys of `Definition.settings`.
LISTED_TOKENS = "additional_special_tokens"  # it is there whenever the tokenizer came with a config
DICTIONARY_LANGUAGE = "dictionary_lang"
FILE_TEMPLATE = "tokcli_file_template"  # the post-processor of a model's files, where its own code adds to that


@dataclass(frozen=True, repr=False)
class Definition:
    """A model, its components and its added tokens, with what its config says about them."""

    model: Model
    # The keys of COMPONENTS, with "truncation" and "padding", spelled as in a version 1.0 tokenizer.json.
    components: Json
    added_tokens: tuple[AddedToken, ...] = ()
    # "bos", "eos" and so on. None says that there is no such token; a missing key leaves it to convention.
    roles: dict[str, str | None] = field(default_factory=dict)
    # The rest of tokenizer_config.json, such as the chat template, kept to be saved again.
    settings: Json = field(default_factory=dict)
    # A last pre-tokenizer that tokenizer.json has no spelling for: XLM's Moses.
    segmenter: Step | None = None
    dialect: "Dialect | None" = None  # how another library runs it, if the file was that library's
    # For a dictionary: the tokenizer that finds the tokens, to which `model` then gives other ids.
    base: "Definition | None" = None
    renumbering: dict[int, int] = field(default_factory=dict)  # from the base's ids; the rest are unknown
    literal_special: bool = False  # the config's split_special_tokens
    lang: str | None = None  # the language that the user chose, where one was chosen
    model_type: str | None = None  # that of the config.json beside the tokenizer
    decoder_start_id: int | None = None  # the id from which that model's decoder starts, if it has one
    stop_ids: tuple[int, ...] = ()  # at which that model's generation stops, if its config says
    departs_from_class: bool = False  # the class in `settings` would undo a change, so it must not be saved
    # Files that transformers reads and tokenizer.json has no place for, by name. They are saved again as they are.
    files: tuple[tuple[str, bytes], ...] = ()

    def with_listed(self, tokens: Iterable[str]) -> Json:
        """Return the settings, with more tokens in the config's list of special tokens."""
        if LISTED_TOKENS not in self.settings:
            return self.settings
        return self.settings | {LISTED_TOKENS: list(dict.fromkeys((*self.settings[LISTED_TOKENS], *tokens)))}
