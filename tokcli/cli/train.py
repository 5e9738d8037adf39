"""The train command."""

import os

from tokcli.cli import console
from tokcli.cli.command import Command
from tokcli.core.errors import UsageError, byte_size, plural
from tokcli.corpus.sources import STDIN
from tokcli.jobs.train.job import parallel_texts, train
from tokcli.jobs.train.settings import TrainSettings
from tokcli.jobs.train.training import TrainSummary


class Train(Command[TrainSettings]):
    """Learn a tokenizer from text, grow or shrink an existing one, or make a dictionary over one."""

    examples = (
        "tokcli train corpus.txt --vocab-size 32000",
        "tokcli train en.txt fr.txt --preset llama --weight fr.txt=3 -o my-model/",
        "tokcli train ru.txt --extend my-model/ --add 4000 --with-weights -o ru/",
        "tokcli train web/ --vocab-size 200k --superwords 20k -o my-model/",
        "tokcli train --parity en/=udhr/en.txt --parity hi/=udhr/hi.txt",
        "tokcli train french.txt --dictionary-for xlm/ --lang fr -o fr.json",
        "tokcli train web/ --slice 3/64 --save-counts counts/3",
        "tokcli train counts/ --vocab-size 128000",
    )

    common = ("--output", "--vocab-size", "--model", "--preset", "--special")
    kind = TrainSettings

    def run(self) -> None:
        inputs = self.values.get("inputs") or list(parallel_texts(self.values.get("parity", ())))
        if not inputs and os.isatty(0):
            raise UsageError("there is no corpus; name its files, or pipe it in")
        settings = self.settings(inputs=inputs or [STDIN])
        with console.progress_bars(wanted=not self.quiet) as progress:
            summary = train(settings, progress, measures=not self.quiet)
        if self.quiet:
            return
        console.say(f"{_headline(settings, summary)}, in {console.seconds()}; wrote {' and '.join(summary.files)}")
        if (before := summary.tokens_before) and (after := summary.tokens) is not None:
            console.say(
                f"The corpus took {before:,} tokens before and takes {after:,} after ({after / before - 1:+.1%})"
            )
        if summary.sampled_bytes:
            console.say(f"The superwords were learned from a sample of {byte_size(summary.sampled_bytes)}")
        if summary.new_ascii_tokens and not settings.script:
            console.say(
                f"The new tokens include {summary.new_ascii_tokens:,} in plain ASCII, so the ids of English and code "
                "change too" + "; --script prevents that" * (not settings.superwords)
            )
        if summary.moved_roles and not settings.with_weights:
            moves = ", ".join(f"{role.upper()} from {old} to {new}" for role, (old, new) in summary.moved_roles.items())
            console.say(
                f"Ids have moved: {moves}; change them in the model's config.json and generation_config.json, or add "
                "--with-weights"
            )
        if summary.unknown_share:
            console.say(f"Unknown tokens make up {summary.unknown_share:.3%} of the corpus")
        console.say_all(summary.notes)


def _headline(settings: TrainSettings, summary: TrainSummary) -> str:
    size = byte_size(summary.bytes)
    if summary.vocab_size is None:
        return f"Counted {plural(summary.distinct_words or 0, 'distinct word')} in {size}"
    if settings.dictionary_for is not None:
        return f"Made a dictionary of {plural(summary.vocab_size, 'token')} from {size}"
    rate = f", {summary.bytes_per_token:.2f} bytes per token" if summary.bytes_per_token else ""
    return f"Trained {plural(summary.vocab_size, 'token')} on {size}{rate}"
