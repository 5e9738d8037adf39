"""The settings of the train job."""

from dataclasses import dataclass

from tokcli.errors import UsageError, require_range
from tokcli.jobs.settings import ByPath, CorpusSettings, Inputs, TokenizerName
from tokcli.storage.files import StrPath
from tokcli.training.options import TrainingOptions


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrainSettings(CorpusSettings):
    """The flags of the train job."""

    inputs: Inputs
    options: TrainingOptions
    output: StrPath | None = None
    weight: ByPath = ()
    budget: ByPath = ()
    seed: int = 0
    max_words: int | None = None
    vocab_size: int | None = None
    like: "TokenizerName | None" = None
    extend: "TokenizerName | None" = None
    add: int | None = None
    prune: "TokenizerName | None" = None
    dictionary_for: "TokenizerName | None" = None
    save_counts: StrPath | None = None
    slice: str | None = None
    ray: str | None = None
    parity: ByPath = ()
    chat_template: StrPath | None = None

    def check(self) -> None:
        require_range("--seed", self.seed, -(1 << 63), (1 << 64) - 1)
        if self.max_words is not None and (self.slice is not None or self.ray is not None):
            raise UsageError(
                "--max-words drops words by their counts in the whole corpus; leave it out with --slice and --ray"
            )
        if self.dictionary_for is not None and (self.ray is not None or self.save_counts is not None):
            raise UsageError("--dictionary-for counts tokens in their order; leave out --ray and --save-counts")
        if self.save_counts is not None and self.parity:
            raise UsageError("saved counts have no languages; save each language's own, and give those to --parity")
        if self.save_counts is not None and self.chat_template is not None:
            raise UsageError("--save-counts writes no tokenizer; give --chat-template when you train on the counts")
        if self.dictionary_for is not None and (self.parity or self.chat_template is not None):
            raise UsageError("--dictionary-for does not go with --parity or --chat-template; leave them out")
        if self.save_counts is not None and self.output is not None:
            raise UsageError("--save-counts writes no tokenizer; leave out -o")
