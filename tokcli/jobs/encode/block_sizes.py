"""How much text a worker takes at a time. No output depends on it.

Each block costs some Python, and pushes the common words out of the processor's cache, so larger blocks are faster,
by up to a tenth. But each worker holds several, and a small input has too few of them to share evenly.
"""

from collections.abc import Sequence

from tokcli.corpus.options import BLOCK_SIZE
from tokcli.corpus.sources import Source, total_size
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.tasks.columns import PLAIN_ROWS
from tokcli.tasks.formatting import FormattingTask
from tokcli.tasks.text import TextTask

_PADDED_IDS = 1 << 24
_MOST_FOR_ALL_WORKERS = 4 << 20
_FEWEST_BLOCKS_EACH = 16
_USUAL_COMPRESSION = 3


def allowed_sizes(task: FormattingTask, settings: EncodeSettings) -> list[int]:
    """Return the block sizes that suit this job, from the smallest up."""
    if settings.pad:  # A block of blank lines must not pad to more ids than memory holds.
        return [min(task.block_size, max(_PADDED_IDS // (settings.row_limit or 1), 1))]
    has_only_ids = type(task.columns) is TextTask and task.columns.rows == PLAIN_ROWS
    # A mixture needs its memory for sorting, and Ray puts many tasks on one machine.
    if has_only_ids and task.block_size == BLOCK_SIZE and not settings.is_mixed and settings.ray is None:
        return [BLOCK_SIZE, 2 * BLOCK_SIZE, 4 * BLOCK_SIZE]
    return [task.block_size]


def best_size(sizes: Sequence[int], sources: Sequence[Source], workers: int) -> int:
    expected = total_size(sources) or _USUAL_COMPRESSION * sum(source.size or 0 for source in sources)
    most = min(_MOST_FOR_ALL_WORKERS, expected // _FEWEST_BLOCKS_EACH) // workers
    return max((size for size in sizes if size <= most), default=sizes[0])
