"""What tokcli train says when it has finished."""

from typing import TYPE_CHECKING

from tokcli.cli import console
from tokcli.errors import plural
from tokcli.jobs.train.vocabulary import TrainJob
from tokcli.training.goal import Result

if TYPE_CHECKING:
    from tokcli.jobs.train.dictionary import DictionaryJob


def training_summary(job: "TrainJob | DictionaryJob", result: Result) -> list[str]:
    if not isinstance(job, TrainJob):
        size, share = console.size(job.counts.bytes_read), job.unknown_share(result.pipeline)
        lines = [f"Made a dictionary of {plural(result.pipeline.vocab_size, 'token')} from {size}"]
        return lines + [f"Unknown tokens make up {share:.3%} of the corpus"] * bool(share)
    counts = job.counts
    is_known = result.tokens and result.pipeline.model.unk_id is None
    tokens, unknown = (result.tokens or 0, 0) if is_known else job.tokens_with(result.pipeline)
    lines = [f"Trained {plural(result.pipeline.vocab_size, 'token')} on {console.size(counts.bytes_read)}"]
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
