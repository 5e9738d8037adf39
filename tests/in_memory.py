"""The engine's jobs on bytes in memory, with any block size."""

import io

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import open_sources, read
from tokcli.corpus.sources import open_stream
from tokcli.dataset.formatters import new_writer
from tokcli.dataset.reading.files import IdFile
from tokcli.jobs.decode import DecodeJob, DecodeOptions
from tokcli.runtime.encoder import dropout_for
from tokcli.tasks.encode import EncodeJob, collect, row_template


def encode(pipeline, data, *, format="ids", jobs=1, dropout=None, frame=None, **read_options):
    settings = {"add_special": True, "bos": False, "eos": False, "max_length": None, "pad_id": None} | (frame or {})
    writer = new_writer(format, pipeline, 4)
    job = EncodeJob(pipeline, row_template(pipeline, **settings), writer, dropout_for(pipeline, dropout, 7))
    parts = []
    options = ReadOptions(**read_options)
    tasks = job.read([open_stream(io.BytesIO(data))], options)
    collect(job.chunks(tasks, options, jobs), lambda chunk: parts.append(chunk.data))
    return parts


def documents(source, **read_options):
    """The texts that the reader finds in bytes or at a path."""
    options = ReadOptions(**read_options)
    sources = (
        [open_stream(io.BytesIO(source))] if isinstance(source, bytes) else open_sources([str(source)], [], options)
    )
    return [
        text.decode(errors="surrogateescape") for task in read(sources, options) for text in task().documents.texts()
    ]


def decode(pipeline, data, *, format="ids", jobs=1, ends_lines=False, skip_special=False, block_size=1 << 20):
    parts = []
    job = DecodeJob(pipeline, DecodeOptions(4, ends_lines, skip_special, block_size))
    job.run([IdFile(open_stream(io.BytesIO(data)), format)], parts.append, jobs=jobs)
    return b"".join(parts)
