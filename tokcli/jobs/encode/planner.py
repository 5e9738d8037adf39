"""Where the flags of `encode` take effect: each is resolved once, into an encoder's rule or a stage of the plan."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from tokcli.core.errors import UsageError, flag, quote
from tokcli.corpus.options import ReadOptions
from tokcli.dataset.formats import check_suffix, format_for, implied_format
from tokcli.engine.encoder import dropout_for, row_template
from tokcli.engine.kernels.rows import RowTemplate
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.formats.hf_config import read_chat_template, read_tools
from tokcli.formats.languages import target_side
from tokcli.jobs.encode.plan import Mix, Spell
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.settings import listed, load_tokenizer, optional_path, with_dictionary
from tokcli.rows.fit import LengthRule, Rule
from tokcli.rows.mixing.mixture import Mixture
from tokcli.rows.special_text import allowed_tokens, finding_only, spelled_in
from tokcli.rows.stages import HoldOut, Holdout, Keep, Stage
from tokcli.rows.tasks import ColumnTask, TextTask, stop_without_separator, with_separator, without_doubles
from tokcli.storage.output import STDOUT, names_directory


class Planner:
    """Works out what the settings ask for, and with it the defaults."""

    def __init__(self, settings: EncodeSettings) -> None:
        self.settings, path = settings, settings.output_path or STDOUT
        kinds = {
            flag("--chat", True): settings.is_chat,
            flag("--target"): settings.has_pairs,
            flag("--offsets", True): settings.offsets,
        }
        if len(asked := [named for named, is_on in (kinds | {flag("--chunk"): settings.chunk}).items() if is_on]) > 1:
            raise UsageError(f"{asked[0]} does not go with {asked[1]}, which gives other rows; leave out one of them")
        has_columns = settings.keep or settings.pack or settings.chunk or settings.has_pairs
        is_implied = (has_columns or (settings.offsets and settings.writes_to_stream)) and not settings.count
        is_open = not (settings.format or implied_format(path))
        usual = "jsonl" if is_implied else None
        if names_directory(path) and not (usual or settings.count):  # A folder is made to train on.
            usual = "jsonl" if settings.is_chat or settings.offsets else "bin"
        self.format = format_ = format_for(path, usual if is_open else settings.format)
        self.is_text = not (settings.is_chat or settings.has_pairs)
        asks_for_ids = not format_.is_for_training or settings.text or settings.count or settings.offsets
        # Training data gets safe defaults. All else asks for a text's ids, and gets the model's library's.
        self.is_for_training = bool(settings.pack or not (self.is_text and asks_for_ids))
        # A model will read on from one document into the next.
        self.joins_documents = (
            self.is_text and self.is_for_training and bool(settings.pack or (format_.is_binary and not settings.pad))
        )
        is_divided = settings.shard_tokens or settings.val_fraction or settings.ray is not None
        needs_files = (is_divided or settings.resume or settings.checksum) and not settings.count
        is_listed = needs_files or names_directory(path) or not format_.is_text or settings.slice
        self.has_manifest = bool(is_listed) and not (settings.count or settings.writes_to_stream)
        if settings.count and not is_open:
            raise UsageError(f"{flag('--count', True)} writes no ids, which {path} would promise; name it .txt")
        if needs_files and settings.writes_to_stream:
            raise UsageError(
                f"{flag('--shard-tokens')}, {flag('--val-fraction')}, {flag('--resume', True)}, {flag('--checksum')} "
                f"and {flag('--ray')} need files; add {flag('-o')} FILE"
            )
        format_.check_output(path)
        if not (settings.count or settings.writes_to_stream):
            check_suffix(path, format_)

    def read_options(self, settings: EncodeSettings) -> ReadOptions:
        """The `settings` are the job's, or those of a source that has input flags of its own."""
        is_by_file = settings.count or settings.chunk or self.format.is_flat or self.joins_documents
        options = settings.read_options(
            "file" if is_by_file and self.is_text else "line", for_training=self.is_for_training or self.has_manifest
        )
        return replace(
            options,
            target_field=None if settings.target_field is None else str(settings.target_field),
            whole_records=settings.is_chat,
            keep=tuple(dict.fromkeys(map(str, listed(settings.keep)))),
            records_as_text=bool(settings.per_file) and self.is_text and settings.field is settings.template is None,
        )

    def stages(self, encoder: ColumnTask, options: ReadOptions, mixture: Mixture | None) -> Iterator[Stage]:
        """Yield what follows the encoder, in order."""
        settings, pipeline = self.settings, encoder.pipeline
        sink = Spell(
            None if settings.count else self.format, pipeline, self.format.width(settings.dtype, pipeline.vocab_size)
        )
        if options.keep:
            yield Keep(options.keep, encoder.documents_each)
        # Binary ids can be cut and moved as they are, and any row held out, so the encoder's worker spells them.
        if is_fused := not (settings.pack or (mixture and sink.format and not sink.width)):
            yield sink
        if mixture:
            yield Mix(mixture, encoder.documents_each)
        elif settings.val_fraction and not settings.from_tokenizer:
            yield HoldOut(Holdout(float(settings.val_fraction), int(settings.seed)))
        if settings.pack:
            from tokcli.rows.packing import Pack, Pad

            yield Pack(int(settings.pack))
            if settings.pad:
                pad_id = pipeline.required_role("pad", flag("--pad", True))
                yield Pad(int(settings.pack), pad_id, pipeline.tokens[pad_id], *self._mask_and_labels)
        if not is_fused:
            yield sink

    def encoder(self, templates: Collection[str], root: str = "") -> ColumnTask:
        """`templates` are the `--template`s of all sources, and `root` is the directory that holds those."""
        settings = self.settings
        loaded = settings.load(settings.tokenizer)
        pipeline = self._checked(with_dictionary(loaded, settings.dictionary))
        dropout = dropout_for(pipeline, settings.dropout, settings.seed)
        if settings.is_chat:
            return self._chat_task(pipeline)
        sides = [pipeline, self._target_pipeline(loaded, pipeline)] if settings.has_pairs else [pipeline]
        allowed = allowed_tokens(sides, listed(settings.allow_special))
        if is_literal := self.is_for_training or allowed or settings.literal_special:
            sides = [finding_only(side, allowed) for side in sides]
        pipeline, marked = sides[0], self._marked_tokens(sides[0], templates) if is_literal else frozenset[str]()
        template = self._template(pipeline)
        if self.is_for_training and (allowed or marked) and settings.overflow != "split":
            template = without_doubles(template, pipeline)
        if self.joins_documents and not (settings.bos or settings.no_add_special or settings.eos is not None):
            template = with_separator(template, pipeline, role := self.format.separator)
            if not (template.head or template.tail):
                stop_without_separator(
                    role, "part the documents", f"give {flag('--no-add-special', True)} to run them together"
                )
        if settings.offsets:
            from tokcli.rows.offsets import OffsetsTask

            return OffsetsTask(pipeline, self._rule(template), dropout)
        if settings.chunk:
            from tokcli.rows.chunks import ChunkTask

            task, names_source = TextTask(pipeline, self._rule(template)), "source" not in listed(settings.keep)
            return ChunkTask(task, int(settings.chunk), int(settings.overlap or 0), root if names_source else None)
        if not settings.has_pairs:
            return TextTask(pipeline, self._rule(template), dropout, marked=marked)
        from tokcli.rows.pairs import PairTask

        if settings.overflow == "split":
            raise UsageError(f"a pair cannot be split; use {flag('--overflow', 'drop')}")
        cut_at = settings.max_length if settings.overflow == "cut" else None
        source, target = (
            Rule(one._replace(max_length=cut_at, pad=None)) for one in (template, self._target_template(sides[1]))
        )
        return PairTask(
            TextTask(pipeline, source, dropout, marked=marked),
            TextTask(sides[1], target, dropout and dropout.copy(1)),
            settings.min_length or 0,
            settings.max_length,
            template.pad,
        )

    def doubtful_tokens(self, encoder: ColumnTask) -> frozenset[str]:
        is_settled = self.settings.is_chat or self.settings.literal_special or not self.is_for_training
        return frozenset() if is_settled else encoder.text_only_tokens

    def separator(self, encoder: ColumnTask) -> tuple[str, str] | None:
        """Return the token that parts joined documents, and where it stands."""
        head, tail = encoder.template.head, encoder.template.tail
        if not (self.joins_documents and (head or tail)):
            return None
        is_last = tail and not (head and self.format.separator == "bos")
        place, id_ = ("ends in", tail[-1]) if is_last else ("starts with", head[0])
        added = encoder.pipeline.added.get(id_)
        return added.content if added else encoder.pipeline.tokens.get(id_, str(id_)), place

    @property
    def _mask_and_labels(self) -> tuple[bool, bool]:
        """Say whether padded rows get those columns. Conversations have labels of their own."""
        return self.format.holds_columns, self.format.holds_columns and self.is_for_training and self.is_text

    def _rule(self, template: RowTemplate) -> Rule:
        settings = self.settings
        # The start of a conversation may have no answer, and its later pieces would have no question.
        overflow = settings.overflow or ("drop" if settings.is_chat and settings.row_limit else None)
        lengths = LengthRule.chosen(overflow, settings.min_length, is_packed=bool(settings.pack))
        padded = (False, False) if template.pad is None else self._mask_and_labels
        is_bare = not (template.head or template.after) and template.pad is None and not settings.is_chat
        return Rule(template, lengths, *padded, self.format.keeps_empty and is_bare)

    def _template(self, pipeline: Pipeline, *, pads: bool = True) -> RowTemplate:
        """Packed rows are padded later, as a whole."""
        settings = self.settings
        return row_template(
            pipeline,
            add_special=not (settings.no_add_special or settings.is_chat),
            bos=bool(settings.bos),
            eos=bool(settings.eos),
            max_length=settings.row_limit,
            pad_id=pipeline.required_role("pad", flag("--pad", True))
            if pads and settings.pad and not settings.pack
            else None,
        )

    def _marked_tokens(self, pipeline: Pipeline, templates: Collection[str]) -> frozenset[str]:
        """Return the tokens that a `--template` spells, and that would otherwise stay text."""
        tokens = spelled_in(templates, pipeline)
        if not (self.settings.chunk or self.settings.offsets):
            return tokens
        if tokens and not self.settings.literal_special:  # Those rows hold text, which could not show what is meant.
            token = quote(min(tokens))
            raise UsageError(
                f"{flag('--template')} spells {token}; for these rows add {flag('--allow-special', token)} or "
                f"{flag('--literal-special', True)}"
            )
        return frozenset()

    def _target_template(self, target: Pipeline) -> RowTemplate:
        """A target needs an end, or the model would never learn to stop."""
        template = self._template(target, pads=False)
        template = without_doubles(template, target) if self.settings.allow_special else template
        if self.settings.no_add_special or self.settings.eos is False:
            return template
        template = with_separator(template, target, "eos")
        if not template.tail:
            stop_without_separator(
                "eos", "end the targets", f"give {flag('--no-add-special', True)} to leave them open"
            )
        return template

    def _checked(self, pipeline: Pipeline) -> Pipeline:
        if self.settings.errors == "bytes" and not pipeline.carries_bytes:
            raise UsageError(
                f"{flag('--errors', 'bytes')} needs a tokenizer with a token for every byte; use replace or skip"
            )
        return pipeline.with_roles(self.settings.roles)

    def _target_pipeline(self, loaded: Pipeline, source: Pipeline) -> Pipeline:
        """`loaded` is the source's tokenizer before its dictionary and its roles."""
        settings = self.settings
        if settings.target_tokenizer:
            # Moses's rules hold for both sides unless they are told apart. A language token never does.
            lang = settings.target_lang or (settings.lang if loaded.definition.segmenter else None)
            target = load_tokenizer(settings.target_tokenizer, lang, as_target=True)
        elif (target := target_side(loaded, settings.target_lang)) is loaded and not settings.target_dictionary:
            return source
        dictionary = settings.target_dictionary or (None if settings.target_tokenizer else settings.dictionary)
        return self._checked(with_dictionary(target, dictionary))

    def _chat_task(self, pipeline: Pipeline) -> ColumnTask:
        from tokcli.rows.chat.encoder import ChatOptions
        from tokcli.rows.chat.layouts import template_variables
        from tokcli.rows.chat.task import ChatTask

        settings, no_pairs = self.settings, None
        template_path, tools_path = optional_path(settings.chat_template), optional_path(settings.tools)
        options = ChatOptions(
            add_generation_prompt=bool(settings.add_generation_prompt),
            with_labels=self.format.holds_columns,
            eos=not settings.no_add_special if settings.eos is None else bool(settings.eos),
            add_special=not settings.no_add_special,
            turns=settings.turns or ("all" if self.format.is_binary else None),
            variables=template_variables(settings.chat_var),
        )
        if settings.pack or settings.pad or settings.overflow in ("cut", "split"):
            no_pairs = "cannot be packed, padded, cut or split"
        elif not (self.format.holds_columns or settings.count):
            no_pairs = f"needs {flag('--format', 'jsonl')} or parquet"
        return ChatTask(
            pipeline,
            self._rule(self._template(pipeline)),
            options,
            chat_template=template_path and read_chat_template(template_path),
            tools=tools_path and read_tools(tools_path),
            skips=settings.errors == "skip",
            allow_special=listed(settings.allow_special),
            no_pairs=no_pairs,
        )
