"""What the encode job has to say when its work is done: figures, warnings and notes."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.corpus.totals import Totals
from tokcli.errors import UsageError, note, plural, stop, warn
from tokcli.jobs.encode.amounts import BY_UNIT, check_held_out
from tokcli.jobs.encode.plan import Plan
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.inputs import has_tables, source_names
from tokcli.jobs.running import Summary, sources_summary
from tokcli.mixing.mixture import Mixture, held_out_input
from tokcli.rows.fit import CUT_OFF, TOO_LONG, TOO_SHORT, UNFIT_PAIRS
from tokcli.rows.table import VAL
from tokcli.storage.output import STDOUT
from tokcli.tasks.columns import SPELLED

if TYPE_CHECKING:
    from tokcli.dataset.manifest import Manifest
    from tokcli.dataset.target import Target
    from tokcli.dataset.writing.transaction import Transaction


@dataclass(kw_only=True, eq=False)
class EncodeSummary(Summary):
    """What `encode_files` returns. When a dataset is up to date, only its manifest's figures are known."""

    documents: int  # or conversations, or pairs
    bytes: int | None  # of text
    tokens: int
    output_format: str | None
    dtype: str | None
    separator: str | None = None  # the token that parts the documents, where they are joined
    rows: int = 0  # that were written; chunks, splitting and packing make it differ from the documents
    cut_rows: int = 0  # that lost their end to the limit
    dropped_documents: int = 0  # that were too long or too short
    manifest: str | None = None
    shards: int = 0
    splits: dict[str, dict[str, int]] = field(default_factory=dict)  # the documents and tokens of train and val
    kept_shards: int = 0  # that an earlier run had finished
    is_up_to_date: bool = False


class Reporter(NamedTuple):
    """Turns the totals of an encode job into its warnings and its summary."""

    settings: EncodeSettings
    plan: Plan
    separator: tuple[str, str] | None  # the token, and the words for where it stands
    inputs: list[str]
    has_whole_files: bool = False  # This is looked into only for a split or a shuffle.

    def counts(self, totals: Totals) -> bytes:
        """Return what `--count` prints: one number, or as in wc a line for each file and one for their total."""
        if not self.settings.per_file:
            return b"%d\n" % totals.tokens
        from tokcli.text.readable import readable

        rows = [(source["tokens"], readable(source["name"])) for source in sources_summary(self.inputs, totals)]
        width = len(str(totals.tokens))
        return "".join(f"{count:{width}} {name}\n" for count, name in (*rows, (totals.tokens, "total"))).encode()

    def report(self, totals: Totals) -> EncodeSummary:
        """Give the warnings that are due at the end. This comes before any output is replaced."""
        settings, summary = self.settings, self._summary(totals)
        totals.losses.warn(but=(SPELLED,) * bool(settings.text or settings.allow_special))
        if self.separator and not (settings.bos or settings.eos):
            note(f"Each document {self.separator[1]} {self.separator[0]}")
        if settings.pack and not settings.overflow and totals.losses.counts.get(TOO_LONG, 0) > summary.documents:
            stop(f"most conversations are over {settings.row_limit:,} tokens; raise --pack, or give --overflow drop")
        if self.plan.mixture:
            self._report_mixing(self.plan.mixture, summary, totals)
        format_ = self.plan.sink.format
        if (
            settings.is_chat
            and format_
            and not (format_.holds_columns or settings.text or settings.add_generation_prompt)
        ):
            note(f"{format_.name} has no place for labels; --format jsonl keeps them")
        return summary

    def commit(
        self, opened: "Transaction", target: "Target", manifest: "Manifest", totals: Totals, kept_shards: int
    ) -> EncodeSummary:
        manifest = manifest._replace(source_documents=totals.documents * (totals.documents != manifest.rows))
        summary = self._with_dataset(self.report(totals), target, manifest, kept_shards)
        self._note_dataset(target, manifest, kept_shards)
        if self.settings.val_fraction and self.settings.slice is None:  # One slice may well have little or nothing.
            self._check_split(manifest, self.settings.val_fraction, summary.documents)
        mixed = [source for source in summary.sources if "share" in source]
        names = source_names([source["name"] for source in mixed])
        sources = [source | {"name": name} for source, name in zip(mixed, names, strict=True)]
        for source in sources:
            del source["bytes"]  # Where reading stops early, this depends on the size of a block.
        opened.commit(manifest._replace(sources=sources))
        return summary

    def up_to_date(self, target: "Target", manifest: "Manifest") -> EncodeSummary:
        summary = self._with_dataset(self._summary(Totals()), target, manifest, len(manifest.shards))
        summary.bytes, summary.sources, summary.is_up_to_date = None, list(manifest.sources), True
        return summary

    def _summary(self, totals: Totals) -> EncodeSummary:
        settings, lost, sink = self.settings, totals.losses.counts, self.plan.sink
        return EncodeSummary(
            documents=totals.documents,
            bytes=totals.text_bytes,
            tokens=totals.tokens,
            rows=totals.rows,
            cut_rows=lost.get(CUT_OFF.second, 0),
            dropped_documents=sum(lost.get(loss, 0) for loss in (TOO_LONG, TOO_SHORT, UNFIT_PAIRS)),
            output_format=sink.format.name if sink.format else None,
            dtype=sink.format.dtype(sink.width) if sink.format else None,
            separator=self.separator and self.separator[0],
            files=[settings.output_path] if settings.output_path and settings.output != STDOUT else [],
            sources=self._sources(totals),
        )

    def _sources(self, totals: Totals) -> list[dict[str, Any]]:
        """In a mixture, a source's documents and tokens are those for training, repeats included."""
        sources = sources_summary(self.inputs, totals)
        if not (self.plan.mixture or has_tables(self.settings.inputs)):
            return sources
        all_tokens = sum(source["tokens"] for source in sources)
        for number, source in enumerate(sources):
            whole = totals.whole_inputs[number : number + 1] if self.plan.mixture else [source["tokens"]]
            source["share"] = round(source["tokens"] / max(all_tokens, 1), 6)
            source["epochs"] = round(source["tokens"] / max(whole[0], 1), 6) if whole else None
            if self.plan.mixture and self.plan.mixture.val_fraction:
                documents, _, tokens = totals.by_input.get(held_out_input(number), (0, 0, 0))
                source |= {"held_out_documents": documents, "held_out_tokens": tokens}
        return sources

    def _report_mixing(self, mixture: Mixture, summary: EncodeSummary, totals: Totals) -> None:
        tokens = sum(source["tokens"] for source in summary.sources)
        if mixture.max_tokens and tokens < mixture.max_tokens:
            note(f"There are {tokens:,} of the {mixture.max_tokens:,} tokens that --max-tokens allows")
        if mixture.is_head and not totals.whole_inputs:
            unread = [source["name"] for source in summary.sources if not source["bytes"]]
            remedy = "add --shuffle to take a sample of all the input"
            if unread:
                warn(f"--max-tokens was reached before {plural(len(unread), 'input')}, such as {unread[0]}; {remedy}")
            else:
                note(f"These are the input's first tokens; {remedy}")
        if mixture.shuffle and self.settings.slice is not None:
            note("A slice is shuffled by itself; a run without --slice, or with --ray, shuffles all")
        elif mixture.shuffle and totals.documents == 1 and self.has_whole_files and self.settings.unit is None:
            # A pipe has no size that could have shown it.
            stop(f"--shuffle has only one document to shuffle; {BY_UNIT}", UsageError)

    def _check_split(self, manifest: "Manifest", fraction: float, documents: int) -> None:
        if self.has_whole_files and not self.plan.mixture:
            check_held_out(manifest.tokens("val") / max(manifest.tokens(), 1), fraction)
        elif not all(manifest.documents.values()):
            empty, count = min(manifest.documents, key=manifest.documents.__getitem__), plural(documents, "document")
            problem = f"--val-fraction {fraction} leaves {empty} empty, with only {count} to divide"
            stop(f"{problem}; choose another share, or add documents", UsageError)

    def _with_dataset(self, summary: EncodeSummary, target: "Target", manifest: "Manifest", kept: int) -> EncodeSummary:
        summary.documents, summary.rows = manifest.source_documents or manifest.rows, manifest.rows
        summary.tokens = manifest.tokens()
        summary.files, summary.manifest = [target.beside(file.name) for file in manifest.files], target.manifest_path
        summary.splits, summary.shards, summary.kept_shards = manifest.splits, len(manifest.shards), kept
        return summary

    def _note_dataset(self, target: "Target", manifest: "Manifest", kept_shards: int) -> None:
        if kept_shards:
            note(f"--resume kept {plural(kept_shards, 'finished shard')}")
        if target.val_fraction:
            note_held_out(manifest.splits[VAL], "row" if manifest.source_documents else "document")
        least = min(shard.tokens for shard in manifest.shards)
        if target.has_numbers and (advice := target.format.advice(least, target.shard_tokens)):
            note(advice)


def note_held_out(figures: dict[str, int], noun: str) -> None:
    note(f"Held out {plural(figures['documents'], noun)} with {plural(figures['tokens'], 'token')}")
