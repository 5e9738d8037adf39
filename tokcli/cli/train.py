"""tokcli train"""

import os
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from tokcli.cli import console
from tokcli.cli.shared_options import DEFAULT_TOKENIZER, tokenizer_files
from tokcli.cli.train_options import TrainOptions
from tokcli.cli.train_summary import training_summary
from tokcli.corpus.batch import warn_of_repairs
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.slices import Slice, slice_of
from tokcli.corpus.sources import STDIN, Source, holds_counts, total_size
from tokcli.errors import InputError, OutputError, UsageError, plural, quote, warn
from tokcli.formats.id_map import id_map_json, id_map_path
from tokcli.formats.loading import load_pipeline
from tokcli.formats.saving import check_target, save
from tokcli.jobs.train.counts import Counts, check_weight
from tokcli.jobs.train.vocabulary import TrainJob, new_job
from tokcli.progress import Progress, no_progress
from tokcli.storage.output import check_writable, names_directory, require_file_name
from tokcli.training.goal import Result
from tokcli.training.options import TrainingOptions

if TYPE_CHECKING:
    from tokcli.jobs.train.dictionary import DictionaryJob

_MODEL_FILES = ("config.json", "tokenizer_config.json")


class Train(TrainOptions):
    """Learn a tokenizer from text, grow or shrink an existing one, or make a dictionary over one."""

    examples = (
        "tokcli train corpus.txt --vocab-size 32000",
        "tokcli train en.txt fr.txt --preset llama --weight fr.txt=3 -o my-model/",
        "tokcli train ru.txt --extend openai-community/gpt2 --add 4000 -o gpt2-ru/",
        "tokcli train french.txt --dictionary-for xlm/ --lang fr -o fr.json",
        "tokcli train web/ --slice 3/64 --save-counts counts/3",
        "tokcli train counts/ --vocab-size 128000",
    )

    def run(self) -> None:
        self.check_flags()
        read_options = self.read_options("line")
        sources = self.sources(read_options, takes_counts=True)
        self.check_division(sources)
        target = self._target(sources)
        self._weights(sources)  # they are checked against the whole input
        if not self.inputs and os.isatty(0):
            raise UsageError("there is no corpus; name its files, or pipe it in")
        saved = list(filter(holds_counts, sources))
        options, bases = self._options(saved), self._bases()
        with console.progress_bars(wanted=not self.quiet) as progress:
            job = self._job(options, bases, progress)
            size = 0 if self.save_counts else job.target_size(self.vocab_size, self.add)
            job.check_errors_policy(self.errors)
            check_writable(target) if self.save_counts else check_target(job.pipeline, target)
            if saved and isinstance(job, TrainJob):
                from tokcli.jobs.train.saved_counts import check_together

                check_together(saved, job.counts)
            if self.ray is not None and isinstance(job, TrainJob):
                from tokcli.jobs.train.cluster import count_on_cluster

                command, weights = self.on_a_worker(), self._weights(sources)
                new_counts = partial(command._counts, options, bases)
                count_on_cluster(
                    self.ray, job.counts, new_counts, sources, weights, read_options, command.jobs or 1, progress
                )
            else:
                self._count(job, sources, read_options)
            if self.save_counts and isinstance(job, TrainJob):
                return self._save_counts(job.counts, options, sources, target)
            if job.counts.is_empty:
                names = sources[0].name + (" and the other inputs" if len(sources) > 1 else "")
                raise InputError(f"{names}: there is no text to train on; give a corpus that is not empty")
            result = job.train(size)
            summary = [] if self.quiet else training_summary(job, result)
        return self._save(result, target, summary)

    def _count(self, job: "TrainJob | DictionaryJob", sources: list[Source], options: ReadOptions) -> None:
        weights = {source.name: weight for source, weight in zip(sources, self._weights(sources), strict=True)}
        taken = sources if self.slice is None else slice_of(sources, options, Slice.parse(self.slice))
        job.counts.expected_bytes = None if any(map(holds_counts, taken[:1])) else total_size(taken)
        warn_of_repairs(job.counts.add_weighted([(source, weights[source.name]) for source in taken], options))

    def _save_counts(self, counts: Counts, options: TrainingOptions, sources: list[Source], target: str) -> None:
        from tokcli.jobs.train.saved_counts import write_counts

        with console.output(target) as write:
            write_counts(write, counts, options, sources, None if self.slice is None else Slice.parse(self.slice))
        if not self.quiet:
            words, size = plural(len(counts.counter.table), "distinct word"), console.size(counts.bytes_read)
            console.say(f"Counted {words} in {size}, in {console.seconds()}; wrote {target}")

    def _save(self, result: Result, target: str, summary: list[str]) -> None:
        maps = {}
        if self.extend or self.prune:
            content = (
                id_map_json("new_to_old", result.new_to_old)
                if self.extend
                else id_map_json("old_to_new", result.old_to_new)
            )
            maps[id_map_path(target)] = content
        save(result.pipeline, target, maps)
        if (self.bos_token or self.eos_token or self.pad_token) and not names_directory(target):
            warn(f"{target} has no place for the BOS, EOS and PAD roles; -o DIR/ keeps them")
        if summary:
            console.say(f"{summary[0]}, in {console.seconds()}; wrote {' and '.join((target, *maps))}")
        for line in summary[1:]:
            console.say(line)

    def _target(self, sources: list[Source]) -> str:
        if self.save_counts is not None:
            if not self.save_counts or (self.save_counts == "-" and os.isatty(1)):
                raise UsageError("counts are binary; give --save-counts a file")
            counts = "/dev/stdout" if self.save_counts == "-" else self.save_counts
            require_file_name(counts)
            names = filter(None, (self.like, self.extend, self.prune))
            console.refuse_to_overwrite(counts, sources, [file for name in names for file in tokenizer_files(name)])
            return counts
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

    def _options(self, saved: Sequence[Source]) -> TrainingOptions:
        options = TrainingOptions(**{entry.name: getattr(self, entry.name) for entry in fields(TrainingOptions)})
        if not saved or self.dictionary_for is not None:
            return options
        from tokcli.jobs.train.saved_counts import with_saved_options

        return with_saved_options(options, saved[0])

    def _bases(self) -> dict[str, Any]:
        names = {"like": self.like, "extending": self.extend, "pruning": self.prune}
        bases = {role: None if name is None else load_pipeline(name) for role, name in names.items()}
        return bases | {
            "dictionary_for": None
            if self.dictionary_for is None
            else load_pipeline(self.dictionary_for, lang=self.lang)
        }

    def _job(self, options: TrainingOptions, bases: dict[str, Any], progress: Progress) -> "TrainJob | DictionaryJob":
        return new_job(options, **bases, max_words=self.max_words, jobs=self.jobs, progress=progress)

    def _counts(self, options: TrainingOptions, bases: dict[str, Any]) -> Counts:
        job = self._job(options, bases, no_progress)
        assert isinstance(job, TrainJob)
        return job.counts
