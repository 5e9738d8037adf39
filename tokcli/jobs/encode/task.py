"""Choosing the task that the settings ask for: text, offsets, chunks, conversations or pairs."""

from typing import Any

from tokcli.dataset.formats import BINARY_FORMATS, RECORD_FORMATS
from tokcli.errors import TokenizerError, UsageError
from tokcli.formats.hf.config import read_chat_template
from tokcli.formats.languages import target_side
from tokcli.formats.text_files import naming, parse_json, read_utf8
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.settings import listed, load_tokenizer, optional_path, roles_of, with_dictionary
from tokcli.kernels.rows import RowTemplate
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.encoder import dropout_for
from tokcli.runtime.templates import row_template
from tokcli.tasks.columns import ColumnTask, RowOptions
from tokcli.tasks.lengths import LengthRule
from tokcli.tasks.text import TextTask


def column_task(settings: EncodeSettings, format_: str) -> ColumnTask:
    loaded = settings.load(settings.tokenizer, literal_special=settings.literal_special and not settings.is_chat)
    pipeline = _checked(settings, with_dictionary(loaded, settings.dictionary))
    template, dropout = _template(settings, pipeline), dropout_for(pipeline, settings.dropout, settings.seed)
    if settings.seed and settings.dropout is None and not (settings.val_fraction or dropout or settings.is_mixed):
        raise UsageError("--seed is for --dropout, --val-fraction, --shuffle or a sample; give one of them")
    lengths = LengthRule.chosen(settings.overflow, settings.min_length, is_packed=bool(settings.pack))
    rows = RowOptions(lengths, with_mask=bool(settings.pad) and format_ in RECORD_FORMATS)
    if settings.is_chat:
        return _chat_task(settings, pipeline, template, rows, format_)
    if settings.offsets:
        from tokcli.tasks.offsets import OffsetsTask

        return OffsetsTask(pipeline, template, dropout, rows)
    if settings.chunk:
        from tokcli.tasks.chunks import ChunkTask

        return ChunkTask(TextTask(pipeline, template, None, rows), int(settings.chunk), int(settings.overlap or 0))
    if not settings.has_pairs:
        return TextTask(pipeline, template, dropout, rows, keeps_empty=format_ == "megatron")
    from tokcli.tasks.pairs import PairTask

    target, cut_at = (
        _target_pipeline(settings, loaded, pipeline),
        settings.max_length if settings.overflow == "cut" else None,
    )
    return PairTask(
        TextTask(pipeline, template._replace(max_length=cut_at), dropout),
        TextTask(target, _template(settings, target)._replace(max_length=cut_at), dropout and dropout.copy(1)),
        settings.min_length or 0,
        settings.max_length,
    )


def _checked(settings: EncodeSettings, pipeline: Pipeline) -> Pipeline:
    if settings.errors == "bytes" and not pipeline.carries_bytes:
        raise UsageError("--errors bytes needs a tokenizer with a token for every byte; use replace or skip")
    return pipeline.with_roles(roles_of(settings.bos_token, settings.eos_token, settings.pad_token))


def _template(settings: EncodeSettings, pipeline: Pipeline) -> RowTemplate:
    return row_template(
        pipeline,
        add_special=not (settings.no_add_special or settings.is_chat),
        bos=bool(settings.bos),
        eos=bool(settings.eos),
        max_length=settings.row_limit,
        pad_id=pipeline.required_role("pad", "--pad") if settings.pad else None,
    )


def _target_pipeline(settings: EncodeSettings, loaded: Pipeline, source: Pipeline) -> Pipeline:
    """`loaded` is the source's tokenizer before its dictionary and its roles."""
    if settings.target_tokenizer:
        # Moses's rules hold for both sides unless they are told apart. A language token never does.
        lang = settings.target_lang or (settings.lang if loaded.definition.segmenter else None)
        target = load_tokenizer(settings.target_tokenizer, lang, settings.literal_special, as_target=True)
    elif (target := target_side(loaded, settings.target_lang)) is loaded and not settings.target_dictionary:
        return source
    dictionary = settings.target_dictionary or (None if settings.target_tokenizer else settings.dictionary)
    return _checked(settings, with_dictionary(target, dictionary))


def _chat_task(
    settings: EncodeSettings, pipeline: Pipeline, template: RowTemplate, rows: RowOptions, format_: str
) -> ColumnTask:
    from tokcli.chat.encoder import ChatOptions
    from tokcli.tasks.chat import ChatTask

    template_path, tools_path = optional_path(settings.chat_template), optional_path(settings.tools)
    options = ChatOptions(
        add_generation_prompt=bool(settings.add_generation_prompt),
        with_labels=format_ in RECORD_FORMATS,
        eos=bool(settings.eos),
        add_special=not settings.no_add_special,
    )
    no_pairs = None
    if settings.pack or settings.pad or settings.overflow in ("cut", "split"):
        no_pairs = "cannot be packed, padded, cut or split"
    elif not (format_ in RECORD_FORMATS or settings.count):
        no_pairs = "needs --format jsonl or parquet"
    return ChatTask(
        pipeline,
        template,
        rows,
        options,
        chat_template=template_path and read_chat_template(template_path),
        tools=tools_path and _read_tools(tools_path),
        skips=settings.errors == "skip",
        allow_special=listed(settings.allow_special),
        needs_answer=format_ in BINARY_FORMATS,
        no_pairs=no_pairs,
    )


def _read_tools(path: str) -> list[Any]:
    with naming(path):
        tools = parse_json(read_utf8(path))
        tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise TokenizerError("this is not a list of tools; give each tool's JSON schema")
        return tools
