"""Measuring corpora of conversations."""

from contextlib import closing

from tokcli.analysis.chat_lengths import ChatLengths, ChatLengthsTask
from tokcli.analysis.report import Subject, as_findings
from tokcli.core.errors import InputError
from tokcli.core.progress import Progress
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, total_size
from tokcli.engine.kernels.rows import RowTemplate
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor
from tokcli.rows.chat.encoder import ChatOptions
from tokcli.rows.chat.task import ChatTask
from tokcli.rows.fit import Rule


def add_chats(
    subjects: list[Subject],
    corpora: list[tuple[str, list[Source]]],
    options: ReadOptions,
    chat: ChatOptions,
    template: str | None,
    jobs: int | None,
    progress: Progress,
) -> None:
    """Give each tokenizer's part of the report its "chats", in one pass over each corpus."""
    skips, bare = options.errors == "skip", RowTemplate([], [])
    task = ChatLengthsTask(
        [ChatTask(one.pipeline, Rule(bare), chat, chat_template=template, tools=None, skips=skips) for one in subjects]
    )
    reader = Reader(options.in_blocks_of(task.block_size))
    meter = Meter(progress, "encoding", total_size([source for _, sources in corpora for source in sources]))
    for name, sources in corpora:
        sums = [ChatLengths() for _ in subjects]
        with closing(LocalExecutor(jobs, total_size(sources)).map(task, reader.places(sources))) as blocks:
            for block in blocks:
                for total, found in zip(sums, block, strict=True):
                    total.add(found)
                meter.advance(block[0].totals.bytes_read)
        for subject, total in zip(subjects, sums, strict=True):
            with as_findings():
                total.totals.losses.warn(prefix=f"{subject.name}: " * (len(subjects) > 1))
            if not total.lengths:
                raise InputError(f"{name}: there is no conversation to measure; give a corpus that is not empty")
            subject.data.setdefault("chats", []).append({"name": name, **total.figures()})
