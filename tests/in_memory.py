"""The engine's road on bytes in memory, with any block size."""

import io
import os
import tempfile
from pathlib import Path
from unittest import mock

import tokcli
from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.listing import open_sources
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.dataset.formats import format_named
from tokcli.engine.encoder import dropout_for, row_template
from tokcli.jobs.encode.plan import Plan, Reading, Spell
from tokcli.rows.fit import Rule
from tokcli.rows.tasks import TextTask
from tokcli.storage.output import StreamWriter


def encode(pipeline, data, *, format="ids", jobs=1, dropout=None, frame=None, **read_options):
    settings = {"add_special": True, "bos": False, "eos": False, "max_length": None, "pad_id": None} | (frame or {})
    encoder = TextTask(pipeline, Rule(row_template(pipeline, **settings)), dropout_for(pipeline, dropout, 7))
    format, parts = format_named(format), []
    sink = Spell(format, pipeline, 4 * format.is_binary)
    plan = Plan(Reading(ReadOptions(**read_options)), encoder, [sink], jobs)
    writer = format.writer(StreamWriter(parts.append), plan.contents, (), None)
    plan.stream([Source.of_stream(io.BytesIO(data))], writer.write)
    return parts


def documents(source, **read_options):
    """The texts that the reader finds in bytes or at a path."""
    options = ReadOptions(**read_options)
    is_data = isinstance(source, bytes)
    sources = [Source.of_stream(io.BytesIO(source))] if is_data else open_sources([str(source)], [], options)
    return [text.decode(errors="surrogateescape") for text in texts_in(blocks_in(Reader(options).places(sources)))]


def texts_in(blocks):
    """Parse the blocks, and join the parts of long documents."""
    texts = []
    for found in (block.parse().documents for block in blocks):
        parts = list(found.texts())
        texts += [texts.pop() + parts[0], *parts[1:]] if found.resumes else parts
    return texts


def decode(pipeline, data, *, input_format="ids", jobs=1, ends_lines=False, skip_special=False, block_size=1 << 20):
    options = {
        "input_format": input_format,
        "dtype": "uint32" if input_format == "bin" else None,
        "skip_special": skip_special,
    }
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TOKCLI_BLOCK_SIZE=str(block_size)):
        (ids := Path(folder, "ids")).write_bytes(data)
        unit, text = "line" if ends_lines else "file", Path(folder, "text")
        tokcli.decode_files(ids, tokcli.Tokenizer(pipeline), output=text, unit=unit, jobs=jobs, no_sync=True, **options)
        return text.read_bytes()
