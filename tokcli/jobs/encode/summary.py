"""What the encode job has to say: its figures, warnings and notes, and stops for amounts that it cannot meet."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.core.errors import UsageError, byte_size, flag, note, plural, stop, warn
from tokcli.corpus.blocks import Totals
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source, total_size
from tokcli.engine.text.byte_alphabet import readable
from tokcli.jobs.encode.plan import Plan
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.inputs import has_tables, source_names
from tokcli.jobs.running import Summary, sources_summary
from tokcli.rows.fit import CUT_OFF, TOO_LONG, TOO_SHORT, UNFIT_PAIRS
from tokcli.rows.mixing.mixture import Mixture, Portion, held_out_input, stop_repeating
from tokcli.rows.stages import Holdout
from tokcli.rows.table import VAL
from tokcli.rows.tasks import SPELLED
from tokcli.storage.output import STDOUT

if TYPE_CHECKING:
    from tokcli.dataset.manifest import Manifest
    from tokcli.dataset.target import Target
    from tokcli.dataset.transaction import Transaction

BY_UNIT = (
    f"a text file is one document here, so say what parts it with {flag('--unit', 'line')}, "
    f"{flag('--unit', 'paragraph')} or {flag('--separator')}"
)

_BOOK_SIZE = 1 << 20
_MOST_BYTES_PER_TOKEN = 8
_MOST_COMPRESSION = 10


def is_one_document(source: Source, options: ReadOptions) -> bool:
    options = source.options or options
    is_text = not options.holds_records(source.suffix) and not source.is_archive
    return is_text and options.reads_whole_files


def outsized(sources: Sequence[Source], options: ReadOptions, most_share: float = 0.5) -> list[Source]:
    """Find the files that are one document each, and too much of the input for any order or division to be even."""
    total = sum(source.size or 0 for source in sources)
    large = (one for one in sources if (one.size or 0) > min(most_share * total, max(_BOOK_SIZE, total / 20)))
    return [source for source in large if is_one_document(source, options)]


def check_split(sources: Sequence[Source], options: ReadOptions, fraction: float, seed: int) -> None:
    """As long as each file is a document, its split is known before any is read."""
    sizes = [source.size or 0 for source in takewhile(lambda source: is_one_document(source, options), sources)]
    if not (sizes and (total := total_size(sources) or sum(sizes) * (len(sizes) == len(sources)))):
        return
    share = sum(sizes[at] for at in Holdout(fraction, seed).among(0, len(sizes))) / total
    check_held_out(share + fraction * (1 - sum(sizes) / total), fraction)


def check_held_out(share: float, fraction: float) -> None:
    if share == 1 or not fraction / 10 <= share <= max(4 * fraction, fraction + 0.2):
        stop(f"{flag('--val-fraction', fraction)} would hold out {share:.0%} of the text; {BY_UNIT}", UsageError)


def check_shuffle(large: Sequence[Source]) -> None:
    for source in large[:1]:
        problem = f"{flag('--shuffle', True)} would leave {source.name}, which is much of the input, in one piece"
        stop(f"{problem}; {BY_UNIT}, or give {flag('--unit', 'file')} to keep it so", UsageError)


def check_portions(sources: Sequence[Source], options: ReadOptions, mixture: Mixture) -> None:
    """Only what is sure from the sizes stops here. The mixture checks again when it has the tokens."""
    for number, run in groupby(sorted(sources, key=attrgetter("input")), attrgetter("input")):
        files, portion = list(run), mixture.portions[number]
        if portion.share or any(file.size is None for file in files):
            continue
        stored, wanted = sum(file.size or 0 for file in files), _wanted_bytes(portion, files)
        is_packed = total_size(files) is None or any(file.is_archive for file in files)
        if portion.budget and portion.budget.size > 1024 + stored * (_MOST_COMPRESSION if is_packed else 1.5):
            stop_repeating(portion, byte_size(stored))
        too_long = (
            file.size or 0 for file in files if (file.size or 0) > 2 * wanted and is_one_document(file, options)
        )
        if 2 * sum(too_long) > stored:
            stop(f"{portion.name} cannot give so small a share; {BY_UNIT}", UsageError)


def _wanted_bytes(portion: Portion, files: Sequence[Source]) -> float:
    if portion.budget:
        return portion.budget.size * (_MOST_BYTES_PER_TOKEN if portion.budget.unit == "tokens" else 1)
    return (portion.weight or 1) * sum(file.size or 0 for file in files)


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
    labelled_tokens: int | None = None  # of conversations, unless a mixture repeats some or leaves some out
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
        rows = [(source["tokens"], readable(source["name"])) for source in sources_summary(self.inputs, totals)]
        width = len(str(totals.tokens))
        return "".join(f"{count:{width}} {name}\n" for count, name in (*rows, (totals.tokens, "total"))).encode()

    def report(self, totals: Totals) -> EncodeSummary:
        """Give the warnings that are due at the end. This comes before any output is replaced."""
        settings, summary = self.settings, self._summary(totals)
        totals.losses.warn(but=(SPELLED,) * bool(settings.text or settings.allow_special))
        if self.separator and not (settings.bos or settings.eos):
            note(f"Each document {self.separator[1]} {self.separator[0]}")
        if settings.is_chat:
            self._report_chats(summary, totals)
        if self.plan.mixture:
            self._report_mixing(self.plan.mixture, summary, totals)
        return summary

    def commit(
        self, opened: "Transaction", target: "Target", manifest: "Manifest", totals: Totals, kept_shards: int
    ) -> EncodeSummary:
        earlier = opened.earlier if self.settings.append else None
        documents = totals.documents + ((earlier.source_documents or earlier.rows) if earlier else 0)
        manifest = manifest._replace(source_documents=documents * (documents != manifest.rows))
        summary = self._with_dataset(self.report(totals), target, manifest, kept_shards)
        self._note_dataset(target, manifest, kept_shards)
        if self.settings.val_fraction and self.settings.slice is None:  # One slice may well have little or nothing.
            self._check_split(manifest, self.settings.val_fraction, summary.documents)
        mixed = [source for source in summary.sources if "share" in source]
        names = source_names([source["name"] for source in mixed])
        sources = [source | {"name": name} for source, name in zip(mixed, names, strict=True)]
        for source in sources:
            del source["bytes"]  # Where reading stops early, this depends on the size of a block.
        opened.commit(manifest._replace(sources=() if earlier else sources))  # Shares would be of the addition alone.
        if earlier:
            note(f"The dataset now has {plural(documents, 'document')} with {plural(summary.tokens, 'token')}")
            summary.documents, summary.rows, summary.tokens = totals.documents, totals.rows, totals.tokens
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

    def _report_chats(self, summary: EncodeSummary, totals: Totals) -> None:
        from tokcli.rows.chat.task import CHAT_ROWS, LABELLED

        settings, counts, format_ = self.settings, totals.losses.counts, self.plan.sink.format
        if not settings.overflow and counts.get(TOO_LONG, 0) > counts.get(CHAT_ROWS, 0):
            stop(
                f"most conversations are over {settings.row_limit:,} tokens; raise "
                f"{flag('--max-length' if settings.max_length else '--pack')}, or give {flag('--overflow', 'drop')}"
            )
        if format_ and format_.holds_columns and not settings.changes_amounts:
            summary.labelled_tokens = counts.get(LABELLED, 0)
        if format_ and not (format_.holds_columns or settings.text or settings.add_generation_prompt):
            note(f"{format_.name} has no place for labels; {flag('--format', 'jsonl')} keeps them")

    def _report_mixing(self, mixture: Mixture, summary: EncodeSummary, totals: Totals) -> None:
        tokens = sum(source["tokens"] for source in summary.sources)
        if mixture.max_tokens and tokens < mixture.max_tokens:
            note(f"There are {tokens:,} of the {mixture.max_tokens:,} tokens that {flag('--max-tokens')} allows")
        if bare := [one["name"] for one in summary.sources if one["tokens"] and one.get("held_out_documents") == 0]:
            note(
                f"Nothing of {plural(len(bare), 'source')} is held out, such as {bare[0]}; raise "
                f"{flag('--val-fraction')}"
            )
        if mixture.is_head and not totals.whole_inputs:
            unread = [source["name"] for source in summary.sources if not source["bytes"]]
            remedy = f"add {flag('--shuffle', True)} to take a sample of all the input"
            if unread:
                warn(
                    f"{flag('--max-tokens')} was reached before {plural(len(unread), 'input')}, such as {unread[0]}; "
                    f"{remedy}"
                )
            else:
                note(f"These are the input's first tokens; {remedy}")
        if mixture.shuffle and self.settings.slice is not None:
            note(
                f"A slice is shuffled by itself; a run without {flag('--slice')}, or with {flag('--ray')}, shuffles all"
            )
        elif mixture.shuffle and totals.documents == 1 and self.has_whole_files and self.settings.unit is None:
            # A pipe has no size that could have shown it.
            stop(f"{flag('--shuffle', True)} has only one document to shuffle; {BY_UNIT}", UsageError)

    def _check_split(self, manifest: "Manifest", fraction: float, documents: int) -> None:
        if self.has_whole_files and not self.plan.mixture:
            check_held_out(manifest.tokens("val") / max(manifest.tokens(), 1), fraction)
        elif not all(manifest.documents.values()):
            empty, count = min(manifest.documents, key=manifest.documents.__getitem__), plural(documents, "document")
            problem = f"{flag('--val-fraction', fraction)} leaves {empty} empty, with only {count} to divide"
            stop(f"{problem}; choose another share, or add documents", UsageError)

    def _with_dataset(self, summary: EncodeSummary, target: "Target", manifest: "Manifest", kept: int) -> EncodeSummary:
        summary.documents, summary.rows = manifest.source_documents or manifest.rows, manifest.rows
        summary.tokens = manifest.tokens()
        summary.files = [target.beside(file.name) for shard in manifest.shards for file in shard.files]
        summary.manifest = target.manifest_path
        summary.splits, summary.shards, summary.kept_shards = manifest.splits, len(manifest.shards), kept
        return summary

    def _note_dataset(self, target: "Target", manifest: "Manifest", kept_shards: int) -> None:
        if kept_shards:
            note(f"{flag('--resume', True)} kept {plural(kept_shards, 'finished shard')}")
        if target.val_fraction:
            note_held_out(manifest.splits[VAL], "row" if manifest.source_documents else "document")
        least = min(shard.tokens for shard in manifest.shards)
        if target.has_numbers and (advice := target.format.advice(least, target.shard_tokens)):
            note(advice)


def note_held_out(figures: dict[str, int], noun: str) -> None:
    note(f"Held out {plural(figures['documents'], noun)} with {plural(figures['tokens'], 'token')}")
