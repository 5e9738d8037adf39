"""tokcli train"""

import os
from collections.abc import Sequence
from dataclasses import fields
from itertools import groupby
from typing import TYPE_CHECKING

from tokcli.cli import console
from tokcli.cli.options import option
from tokcli.cli.shared_options import DEFAULT_TOKENIZER, ReadsText, SetsRoles, tokenizer_files
from tokcli.corpus.sources import STDIN, Source, total_size
from tokcli.engine.counting import check_weight
from tokcli.engine.train import TrainJob, new_job
from tokcli.errors import InputError, OutputError, UsageError, plural, quote, warn
from tokcli.files import is_directory
from tokcli.formats.id_map import id_map_json, id_map_path
from tokcli.formats.loading import load_pipeline
from tokcli.formats.saving import check_target, save
from tokcli.pipeline.presets import PRESETS
from tokcli.progress import Progress
from tokcli.training.options import MODELS, NORMAL_FORMS, TrainingOptions
from tokcli.training.task import Result

if TYPE_CHECKING:
    from tokcli.engine.dictionary import DictionaryJob

_RECIPE, _VOCABULARY, _TEXT, _ADAPTING = "Recipe", "Vocabulary", "Text rules", "Adapting a tokenizer"
_MODEL_FILES = ("config.json", "tokenizer_config.json")


class Train(SetsRoles, ReadsText):
    """Learn a tokenizer from text, grow or shrink an existing one, or make a dictionary over one."""

    examples = (
        "tokcli train corpus.txt --vocab-size 32000",
        "tokcli train en.txt fr.txt --preset llama --weight fr.txt=3 -o my-model/",
        "tokcli train russian.txt --extend openai-community/gpt2 --add 4000 -o gpt2-ru/",
        "tokcli train french.txt --dictionary-for xlm/ --lang fr -o fr.json",
    )

    output: str | None = option(
        "-o",
        "--output",
        metavar="FILE|DIR/",
        help="DIR/ is what AutoTokenizer loads. Default: ./tokenizer.json.",
    )
    weight: Sequence[str] = option(
        "--weight", repeatable=True, metavar="PATH=W", group="Input", help="Multiply one input's counts by W."
    )
    max_words: int | None = option(
        "--max-words",
        kind=int,
        metavar="N",
        group="Input",
        help="Bound memory: keep only the N commonest words.",
    )
    model: str | None = option("--model", choices=MODELS, group=_RECIPE, help="Default: byte-level bpe.")
    preset: str | None = option("--preset", choices=tuple(PRESETS), group=_RECIPE, help="A well-known recipe.")
    like: str | None = option("--like", metavar="NAME", group=_RECIPE, help="Use this tokenizer's recipe.")
    vocab_size: int | None = option(
        "--vocab-size", kind=int, metavar="N", group=_VOCABULARY, help="Every token included. Default: 32000."
    )
    min_frequency: int | None = option(
        "--min-frequency",
        kind=int,
        metavar="N",
        group=_VOCABULARY,
        help="Learn nothing rarer. Default: 2; 1 in a dictionary.",
    )
    max_token_length: int | None = option(
        "--max-token-length",
        kind=int,
        metavar="N",
        group=_VOCABULARY,
        help="In characters, or bytes if byte-level.",
    )
    character_coverage: float | None = option(
        "--character-coverage",
        kind=float,
        metavar="F",
        group=_VOCABULARY,
        help="The alphabet's share of the text.",
    )
    byte_fallback: bool = option(
        "--byte-fallback", kind=bool, group=_VOCABULARY, help="Spell unknown characters as bytes."
    )
    special_tokens: Sequence[str] = option(
        "--special",
        repeatable=True,
        metavar="TOKEN",
        group="Special tokens",
        help="One more, after the defaults.",
    )
    no_default_specials: bool = option(
        "--no-default-specials", kind=bool, group="Special tokens", help="Leave out the recipe's own."
    )
    normalize: str | None = option("--normalize", choices=NORMAL_FORMS, group=_TEXT, help="The Unicode normal form.")
    lowercase: bool = option("--lowercase", kind=bool, group=_TEXT, help="Lower-case the text.")
    pattern: str | None = option("--pattern", metavar="REGEX", group=_TEXT, help="Split into words with this.")
    split_digits: bool = option("--split-digits", kind=bool, group=_TEXT, help="Make each digit a word.")
    lang: str | None = option("--lang", metavar="CODE", group=_TEXT, help="The language, for xlm. Default: en.")
    extend: str | None = option("--extend", metavar="NAME", group=_ADAPTING, help="Add tokens to this tokenizer.")
    add: int | None = option("--add", kind=int, metavar="N", group=_ADAPTING, help="How many tokens to add.")
    prune: str | None = option("--prune", metavar="NAME", group=_ADAPTING, help="Shrink this one to --vocab-size.")
    dictionary_for: str | None = option(
        "--dictionary-for", metavar="NAME", group=_ADAPTING, help="Number this one's tokens by their counts."
    )

    def run(self) -> None:
        read_options = self.read_options("line")
        sources = self.sources(read_options)
        target, weights = self._target(sources), self._weights(sources)
        if not self.inputs and os.isatty(0):
            raise UsageError("there is no corpus; name its files, or pipe it in")
        with console.progress_bars(wanted=not self.quiet) as progress:
            job = self._job(progress)
            size = job.target_size(self.vocab_size, self.add)
            job.check_errors_policy(self.errors)
            check_target(job.pipeline, target)
            job.counts.expected_bytes = total_size(sources)
            for weight, group in groupby(zip(weights, sources, strict=True), key=lambda pair: pair[0]):
                job.counts.add_sources([source for _, source in group], read_options, weight)
            if job.counts.is_empty:
                names = sources[0].name + (" and the other inputs" if len(sources) > 1 else "")
                raise InputError(f"{names}: there is no text to train on; give a corpus that is not empty")
            result = job.train(size)
            summary = [] if self.quiet else self._summary(job, result)
        maps = {}
        if self.extend or self.prune:
            content = (
                id_map_json("new_to_old", result.new_to_old)
                if self.extend
                else id_map_json("old_to_new", result.old_to_new)
            )
            maps[id_map_path(target)] = content
        save(result.pipeline, target, maps)
        if (self.bos_token or self.eos_token or self.pad_token) and not is_directory(target):
            warn(f"{target} has no place for the BOS, EOS and PAD roles; -o DIR/ keeps them")
        if summary:
            console.say(f"{summary[0]}, in {console.seconds()}; wrote {' and '.join((target, *maps))}")
        for line in summary[1:]:
            console.say(line)

    def _target(self, sources: list[Source]) -> str:
        if self.output is None and os.path.exists(DEFAULT_TOKENIZER) and any(map(os.path.exists, _MODEL_FILES)):
            raise OutputError("./tokenizer.json belongs to the model in this directory; name the output with -o")
        if self.output == "-" and (self.extend or self.prune):
            raise UsageError("--extend and --prune write an id map beside the tokenizer; give -o a file")
        target = "/dev/stdout" if self.output == "-" else self.output or DEFAULT_TOKENIZER
        # Only -o can ask for the tokenizer that this one is made from to be replaced.
        bases = [] if self.output else [name for name in (self.like, self.extend, self.prune) if name]
        bases += tokenizer_files(self.dictionary_for) if self.dictionary_for else []  # it is no use without them
        console.refuse_to_overwrite(target, sources, bases)
        return target

    def _weights(self, sources: list[Source]) -> list[float]:
        """A file takes the weight of the nearest path that holds it."""
        given = {}
        for item in self.weight:
            path, _, number = item.rpartition("=")
            try:
                given[os.path.abspath(path)] = weight = float(number)
            except ValueError:
                path = ""
            if not path:
                raise UsageError(f"--weight {quote(item)} is not PATH=W; give one such as fr.txt=2.5")
            check_weight(weight)
        files = [os.path.abspath(source.path or STDIN) + os.sep for source in sources]
        holders = [[path for path in given if file.startswith(os.path.join(path, ""))] for file in files]
        for path in given.keys() - {path for paths in holders for path in paths}:
            raise UsageError(
                f"--weight names {os.path.relpath(path)}, which is not an input; list it among the files too"
            )
        return [given[max(paths, key=len)] if paths else 1.0 for paths in holders]

    def _job(self, progress: Progress) -> "TrainJob | DictionaryJob":
        base = self.dictionary_for
        return new_job(
            TrainingOptions(**{entry.name: getattr(self, entry.name) for entry in fields(TrainingOptions)}),
            dictionary_for=load_pipeline(base, lang=self.lang) if base is not None else None,
            like=load_pipeline(self.like) if self.like is not None else None,
            extending=load_pipeline(self.extend) if self.extend is not None else None,
            pruning=load_pipeline(self.prune) if self.prune is not None else None,
            max_words=self.max_words,
            jobs=self.jobs,
            progress=progress,
        )

    def _summary(self, job: "TrainJob | DictionaryJob", result: Result) -> list[str]:
        if not isinstance(job, TrainJob):
            size, share = console.size(job.counts.bytes_read), job.unknown_share(result.pipeline)
            lines = [f"Made a dictionary of {plural(result.pipeline.id_limit, 'token')} from {size}"]
            return lines + [f"Unknown tokens make up {share:.3%} of the corpus"] * bool(share)
        counts = job.counts
        is_known = result.tokens and result.pipeline.model.unk_id is None
        tokens, unknown = (result.tokens or 0, 0) if is_known else job.tokens_with(result.pipeline)
        lines = [f"Trained {plural(result.pipeline.id_limit, 'token')} on {console.size(counts.bytes_read)}"]
        if tokens and not counts.dropped_words:
            lines[0] += f", {counts.weighted_bytes / tokens:.2f} bytes per token"
        if job.base and (before := job.tokens_with(job.base)[0]):
            lines.append(
                f"The corpus took {before // counts.scale:,} tokens before "
                f"and takes {tokens // counts.scale:,} after ({tokens / before - 1:+.1%})"
            )
        if unknown:
            lines.append(f"Unknown tokens make up {unknown / tokens:.3%} of the corpus")
        return lines
