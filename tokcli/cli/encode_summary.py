"""What tokcli encode says when it has finished."""

import os
from typing import TYPE_CHECKING, NamedTuple

from tokcli.cli import console
from tokcli.cli.encode_options import EncodeOptions
from tokcli.dataset.formats import BINARY_FORMATS, FLAT_FORMATS, dtype_name
from tokcli.errors import plural, warn
from tokcli.kernels.rows import RowTemplate
from tokcli.storage.output import names_directory
from tokcli.tasks.encode import Totals

if TYPE_CHECKING:
    from tokcli.dataset.writing.writer import Written

_WORTH_A_SUMMARY = 1 << 20  # bytes through a pipe
_LLMC_USUAL_BATCH = 64 * 1024


class EncodeSummary(NamedTuple):
    flags: EncodeOptions
    format: str
    width: int
    totals: Totals
    written: "Written | None"

    def warn_of_conventions(self, frame: RowTemplate) -> None:
        flags, format_, _, totals, written = self
        count, flag = f"{totals.documents:,} documents", "--bos" if format_ == "llmc" else "--eos"
        if format_ in BINARY_FORMATS and totals.documents > 1 and not (flags.pad or flags.is_chat):
            if not (frame.head or frame.tail):
                warn(f"{count} are joined with nothing between them; {flag} separates them")
            elif format_ == "llmc" and not frame.head:
                warn("llm.c's data has its separator before each document, and this has it after; use --bos")
            elif format_ == "megatron" and not frame.tail:
                warn("Megatron looks for a separator after each document, and this has it before; add --eos")
        if written and flags.val_fraction and not all(written.manifest.documents.values()):
            empty = min(written.manifest.documents, key=written.manifest.documents.__getitem__)
            remedy = "a text file is one document unless you add --unit line, --unit paragraph or --separator"
            remedy = remedy if format_ in FLAT_FORMATS and not (flags.unit or flags.separator) else "add more text"
            warn(f"{empty} is empty, with only {plural(totals.documents, 'document')} to divide; {remedy}")

    def say(self) -> None:
        flags, format_, width, totals, written = self
        noun = "conversation" if flags.is_chat else "pair" if flags.has_pairs else "document"
        is_measured = noun == "document" and not (written and written.kept_shards)
        if flags.inputs or not console.is_stdout(flags.output) or totals.bytes_read >= _WORTH_A_SUMMARY:
            line = f"Encoded {plural(totals.documents, noun)} "
            line += f"({console.size(totals.text_bytes)}) " * is_measured + f"to {plural(totals.tokens, 'token')}"
            if totals.tokens and flags.max_length is None and is_measured:
                line += f", {totals.text_bytes / totals.tokens:.2f} bytes per token,"
            line += f" in {console.seconds()}"
            if not console.is_stdout(flags.output):
                line += f"; wrote {self._outputs()}" + (f" ({dtype_name(width, format_)})" if width else "")
            console.say(line)
        for line in self._remarks():
            console.say(line)

    def _outputs(self) -> str:
        flags, written = self.flags, self.written
        if not written or not flags.output:
            return str(flags.output)
        directory = flags.output if names_directory(flags.output) else os.path.dirname(flags.output)
        names = [os.path.join(directory, file.name) for file in written.manifest.files]
        return (
            " and ".join(names)
            if len(names) <= 2
            else f"{plural(len(written.manifest.shards), 'shard')}, from {names[0]} on"
        )

    def _remarks(self) -> list[str]:
        flags, format_, width, totals, written = self
        lines = []
        if written and written.kept_shards:
            lines.append(f"--resume kept {plural(written.kept_shards, 'finished shard')}")
        if written and flags.val_fraction:
            documents, tokens = written.manifest.documents["val"], written.manifest.tokens("val")
            lines.append(f"Held out {plural(documents, 'document')} with {plural(tokens, 'token')}")
        if written and format_ == "llmc" and (flags.shard_tokens or flags.ray):
            least = min(shard.tokens for shard in written.manifest.shards)
            if least <= _LLMC_USUAL_BATCH < (flags.shard_tokens or least + 1):
                lines.append(f"One shard has only {plural(least, 'token')}; llm.c needs more than a batch in each")
        if written and width == 4 and format_ in ("bin", "llmc") and not flags.dtype:
            reader = "nanoGPT" if format_ == "bin" else "llm.c's C trainer"
            lines.append(f"The ids need 32 bits, and {reader} reads only 16")
        if flags.is_chat and format_ != "jsonl" and not (flags.count or flags.add_generation_prompt or flags.text):
            lines.append(f"{format_} has no place for labels; --format jsonl keeps them")
        if totals.cut_off:
            lines.append(f"--max-length cut off {plural(totals.cut_off, 'token')}")
        if totals.unknown and not flags.text:
            lines.append(f"The dictionary lacks {plural(totals.unknown, 'token')} of the text, which became UNK")
        if totals.special_tokens and not flags.text:
            count = plural(totals.special_tokens, "special token")
            lines.append(f"The text spells out {count}; --literal-special would keep them as plain text")
        return lines
