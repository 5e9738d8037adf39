"""What the encode job has to say when its work is done: figures, warnings and notes."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.corpus.totals import Totals
from tokcli.dataset.formats import BINARY_FORMATS, FLAT_FORMATS, INDEXED_FORMATS, RECORD_FORMATS, dtype_name
from tokcli.errors import plural, warn
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.inputs import has_tables, source_names
from tokcli.jobs.running import Summary, sources_summary
from tokcli.kernels.rows import RowTemplate
from tokcli.keywords import respelled
from tokcli.mixing.mixture import Mixture, held_out_input
from tokcli.storage.output import STDOUT
from tokcli.tasks.columns import SPELLED
from tokcli.tasks.lengths import CUT_OFF, TOO_LONG, TOO_SHORT, UNFIT_PAIRS

if TYPE_CHECKING:
    from tokcli.dataset.manifest import Manifest
    from tokcli.dataset.target import Target
    from tokcli.dataset.writing.transaction import Transaction

_LLMC_USUAL_BATCH = 64 * 1024
_LONG_DOCUMENT = 250_000  # tokens


@dataclass(kw_only=True, eq=False)
class EncodeSummary(Summary):
    """What `encode_files` returns. When a dataset is up to date, only its manifest's figures are known."""

    documents: int  # or conversations, or pairs
    bytes: int | None  # of text
    tokens: int
    output_format: str | None
    dtype: str | None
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
    format: str
    width: int
    template: RowTemplate
    inputs: list[str]
    mixture: Mixture | None = None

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
        settings, losses = self.settings, totals.losses
        losses.warn(but=() if self._spelled_tokens(totals) else (SPELLED,))
        self._warn_of_separators(totals.documents)
        summary = self._summary(totals)
        if self.mixture:
            self._warn_of_mixing(self.mixture, summary, totals)
        if settings.is_chat and not (self.format in RECORD_FORMATS or settings.count or settings.text):
            summary.notes += [f"{self.format} has no place for labels; --format jsonl keeps them"] * (
                not settings.add_generation_prompt
            )
        if SPELLED in losses.counts and not (self._spelled_tokens(totals) or settings.text):
            summary.notes.append(
                f"The text spells out {plural(losses.counts[SPELLED], SPELLED.noun)}; {SPELLED.remedy}"
            )
        summary.notes = list(map(respelled, summary.notes))
        return summary

    def commit(
        self, opened: "Transaction", target: "Target", manifest: "Manifest", totals: Totals, kept_shards: int
    ) -> EncodeSummary:
        manifest = manifest._replace(source_documents=totals.documents * (totals.documents != manifest.rows))
        summary = self._with_dataset(self.report(totals), target, manifest, kept_shards)
        summary.notes[:0] = map(respelled, self._dataset_notes(manifest, kept_shards))
        if self.settings.val_fraction and not all(manifest.documents.values()):
            empty = min(manifest.documents, key=manifest.documents.__getitem__)
            is_by_file = self.format in FLAT_FORMATS and not (self.settings.unit or self.settings.separator)
            remedy = "a text file is one document unless you add --unit line, --unit paragraph or --separator"
            count = plural(summary.documents, "document")
            warn(f"{empty} is empty, with only {count} to divide; {remedy if is_by_file else 'add more text'}")
        mixed = [source for source in summary.sources if "share" in source]
        names = source_names([source["name"] for source in mixed])
        sources = [source | {"name": name} for source, name in zip(mixed, names, strict=True)]
        for source in sources:
            del source["bytes"]  # Where reading stops early, this depends on the size of a block.
        opened.commit(manifest._replace(spelled_special_tokens=self._spelled_tokens(totals), sources=sources))
        return summary

    def up_to_date(self, target: "Target", manifest: "Manifest") -> EncodeSummary:
        summary = self._with_dataset(self._summary(Totals()), target, manifest, len(manifest.shards))
        summary.bytes, summary.sources, summary.is_up_to_date = None, list(manifest.sources), True
        return summary

    def _summary(self, totals: Totals) -> EncodeSummary:
        settings, lost = self.settings, totals.losses.counts
        return EncodeSummary(
            documents=totals.documents,
            bytes=totals.text_bytes,
            tokens=totals.tokens,
            rows=totals.rows,
            cut_rows=lost.get(CUT_OFF.second, 0),
            dropped_documents=sum(lost.get(loss, 0) for loss in (TOO_LONG, TOO_SHORT, UNFIT_PAIRS)),
            output_format=None if settings.count else self.format,
            dtype=dtype_name(self.width, self.format) if self.width else None,
            files=[settings.output_path] if settings.output_path and settings.output != STDOUT else [],
            sources=self._sources(totals),
        )

    def _sources(self, totals: Totals) -> list[dict[str, Any]]:
        """In a mixture, a source's documents and tokens are those for training, repeats included."""
        sources = sources_summary(self.inputs, totals)
        if not (self.mixture or has_tables(self.settings.inputs)):
            return sources
        all_tokens = sum(source["tokens"] for source in sources)
        for number, source in enumerate(sources):
            whole = totals.whole_inputs[number : number + 1] if self.mixture else [source["tokens"]]
            source["share"] = round(source["tokens"] / max(all_tokens, 1), 6)
            source["epochs"] = round(source["tokens"] / max(whole[0], 1), 6) if whole else None
            if self.mixture and self.mixture.val_fraction:
                documents, _, tokens = totals.by_input.get(held_out_input(number), (0, 0, 0))
                source |= {"held_out_documents": documents, "held_out_tokens": tokens}
        return sources

    def _warn_of_mixing(self, mixture: Mixture, summary: EncodeSummary, totals: Totals) -> None:
        settings, tokens = self.settings, sum(source["tokens"] for source in summary.sources)
        has_stopped = mixture.is_head and not totals.whole_inputs
        if mixture.max_tokens and tokens < mixture.max_tokens:
            is_whole = settings.has_pairs or settings.pad or settings.chunk
            cause = "add text, or repeat some with --weight" + "; and such rows are never cut" * bool(is_whole)
            warn(f"there are only {tokens:,} of the {mixture.max_tokens:,} tokens that --max-tokens asks for; {cause}")
        if has_stopped:
            unread = [source["name"] for source in summary.sources if not source["bytes"]]
            remedy = "add --shuffle to take a sample of all the input"
            if unread:
                warn(f"--max-tokens was reached before {plural(len(unread), 'input')}, such as {unread[0]}; {remedy}")
            else:
                summary.notes.append(f"These are the input's first tokens; {remedy}")
        is_by_file = self.format in FLAT_FORMATS and not (settings.unit or settings.separator or settings.count)
        if is_by_file and not mixture.is_head and totals.tokens > _LONG_DOCUMENT * max(totals.documents, 1):
            warn(
                f"only {plural(totals.documents, 'document')} could be mixed, since a text file is one document; "
                "add --unit line, --unit paragraph or --separator, or --unit file to accept that"
            )
        if mixture.shuffle and settings.slice is not None:
            summary.notes.append("A slice is shuffled by itself; a run without --slice, or with --ray, shuffles all")

    def _with_dataset(self, summary: EncodeSummary, target: "Target", manifest: "Manifest", kept: int) -> EncodeSummary:
        summary.documents, summary.rows = manifest.source_documents or manifest.rows, manifest.rows
        summary.tokens = manifest.tokens()
        summary.files, summary.manifest = [target.beside(file.name) for file in manifest.files], target.manifest_path
        summary.splits, summary.shards, summary.kept_shards = manifest.splits, len(manifest.shards), kept
        return summary

    def _spelled_tokens(self, totals: Totals) -> int:
        """Count the special tokens in the text, where a model could take them for those that mark the documents."""
        has_marks = (self.template.head or self.template.tail) and not self.settings.text
        return totals.losses.counts.get(SPELLED, 0) if has_marks else 0

    def _warn_of_separators(self, documents: int) -> None:
        format_, head, tail = self.format, self.template.head, self.template.tail
        if format_ not in BINARY_FORMATS or documents < 2 or self.settings.pad or self.settings.is_chat:
            return
        if not (head or tail):
            flag = "--bos" if format_ == "llmc" else "--eos"
            warn(f"{documents:,} documents are joined with nothing between them; {flag} separates them")
        elif format_ == "llmc" and not head:
            warn("llm.c's data has its separator before each document, and this has it after; use --bos")
        elif format_ in INDEXED_FORMATS and not tail:
            trainer = "Megatron" if format_ == "megatron" else "nanotron"
            warn(f"{trainer} looks for a separator after each document, and this has it before; add --eos")

    def _dataset_notes(self, manifest: "Manifest", kept_shards: int) -> list[str]:
        settings, notes = self.settings, []
        if kept_shards:
            notes.append(f"--resume kept {plural(kept_shards, 'finished shard')}")
        if settings.val_fraction:
            documents, tokens = manifest.documents["val"], manifest.tokens("val")
            noun = "row" if manifest.source_documents else "document"
            notes.append(f"Held out {plural(documents, noun)} with {plural(tokens, 'token')}")
        if self.format == "llmc" and (settings.shard_tokens or settings.ray):
            least = min(shard.tokens for shard in manifest.shards)
            if least <= _LLMC_USUAL_BATCH < (settings.shard_tokens or least + 1):
                notes.append(f"One shard has only {plural(least, 'token')}; llm.c needs more than a batch in each")
        if self.width == 4 and self.format in ("bin", "llmc") and not settings.dtype:
            reader = "nanoGPT" if self.format == "bin" else "llm.c's C trainer"
            notes.append(f"The ids need 32 bits, and {reader} reads only 16")
        return notes
