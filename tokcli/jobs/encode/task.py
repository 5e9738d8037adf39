"""Choosing the task that the settings ask for: text, offsets, chunks, conversations or pairs."""

from collections.abc import Collection
from typing import Any

from tokcli.dataset.formats import BINARY_FORMATS, RECORD_FORMATS
from tokcli.errors import TokenizerError, UsageError, quote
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
from tokcli.tasks.separators import stop_without_separator, with_separator, without_doubles
from tokcli.tasks.special_text import allowed_tokens, finding_only, spelled_in
from tokcli.tasks.text import TextTask


def column_task(settings: EncodeSettings, format_: str, templates: Collection[str]) -> ColumnTask:
    """`templates` are the `--template`s of all sources."""
    loaded = settings.load(settings.tokenizer)
    pipeline = _checked(settings, with_dictionary(loaded, settings.dictionary))
    dropout = dropout_for(pipeline, settings.dropout, settings.seed)
    if settings.seed and settings.dropout is None and not (settings.val_fraction or dropout or settings.is_mixed):
        raise UsageError("--seed is for --dropout, --val-fraction, --shuffle or a sample; give one of them")
    has_mask, is_for_training = bool(settings.pad) and format_ in RECORD_FORMATS, settings.makes_training_data(format_)
    lengths = LengthRule.chosen(settings.overflow, settings.min_length, is_packed=bool(settings.pack))
    lengths = lengths.for_conversations() if settings.is_chat else lengths
    rows = RowOptions(lengths, has_mask, has_mask and is_for_training and not settings.is_chat)
    if settings.is_chat:
        return _chat_task(settings, pipeline, _template(settings, pipeline), rows, format_)
    sides = [pipeline, _target_pipeline(settings, loaded, pipeline)] if settings.has_pairs else [pipeline]
    allowed = allowed_tokens(sides, listed(settings.allow_special))
    if is_for_training or allowed or settings.literal_special:
        sides = [finding_only(side, allowed) for side in sides]
    pipeline, marked = sides[0], _marked_tokens(settings, format_, sides[0], templates)
    template = _template(settings, pipeline)
    if is_for_training and (allowed or marked) and settings.overflow != "split":
        template = without_doubles(template, pipeline)
    if settings.joins_documents(format_) and not (settings.bos or settings.no_add_special or settings.eos is not None):
        template = _separated(template, pipeline, "bos" if format_ == "llmc" else "eos")
    if settings.offsets:
        from tokcli.tasks.offsets import OffsetsTask

        return OffsetsTask(pipeline, template, dropout, rows)
    if settings.chunk:
        from tokcli.tasks.chunks import ChunkTask

        return ChunkTask(TextTask(pipeline, template, None, rows), int(settings.chunk), int(settings.overlap or 0))
    if not settings.has_pairs:
        return TextTask(pipeline, template, dropout, rows, keeps_empty=format_ == "megatron", marked=marked)
    from tokcli.tasks.pairs import PairTask

    cut_at = settings.max_length if settings.overflow == "cut" else None
    return PairTask(
        TextTask(pipeline, template._replace(max_length=cut_at), dropout, marked=marked),
        TextTask(
            sides[1], _target_template(settings, sides[1])._replace(max_length=cut_at), dropout and dropout.copy(1)
        ),
        settings.min_length or 0,
        settings.max_length,
    )


def _marked_tokens(
    settings: EncodeSettings, format_: str, pipeline: Pipeline, templates: Collection[str]
) -> frozenset[str]:
    """Return the tokens that a `--template` spells, and that would otherwise stay text."""
    if not (settings.makes_training_data(format_) or settings.allow_special or settings.literal_special):
        return frozenset()
    tokens = spelled_in(templates, pipeline)
    if not (settings.chunk or settings.offsets):
        return tokens
    if tokens and not settings.literal_special:  # Those rows hold text, which could not show which spelling is meant.
        token = quote(min(tokens))
        raise UsageError(f"--template spells {token}; for these rows add --allow-special {token} or --literal-special")
    return frozenset()


def _separated(template: RowTemplate, pipeline: Pipeline, role: str) -> RowTemplate:
    template = with_separator(template, pipeline, role)
    if not (template.head or template.tail):
        stop_without_separator(role, "part the documents", "give --no-add-special to run them together")
    return template


def _target_template(settings: EncodeSettings, target: Pipeline) -> RowTemplate:
    """A target needs an end, or the model would never learn to stop."""
    template = _template(settings, target)
    template = without_doubles(template, target) if settings.allow_special else template
    if settings.no_add_special or settings.eos is False:
        return template
    template = with_separator(template, target, "eos")
    if not template.tail:
        stop_without_separator("eos", "end the targets", "give --no-add-special to leave them open")
    return template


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
        target = load_tokenizer(settings.target_tokenizer, lang, as_target=True)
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
        eos=not settings.no_add_special if settings.eos is None else bool(settings.eos),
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
