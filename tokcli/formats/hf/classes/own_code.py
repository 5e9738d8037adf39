"""Models that bring their own tokenizer code. tokcli never runs it, and it may add tokens that no file mentions."""

import os
from dataclasses import replace

from tokcli.errors import TokenizerError, quote, stop
from tokcli.formats.hf.classes.overrides import with_components
from tokcli.formats.hf.classes.table import class_named
from tokcli.formats.text_files import naming
from tokcli.pipeline.definition import FILE_TEMPLATE, Definition
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.post_processors import Inserted, Slot, template_of


def with_own_prefix(definition: Definition, directory: str) -> Definition:
    """Put before each text what the model's own code does, unless the files have settled that."""
    settings = definition.settings
    known = class_named(name := settings.get("tokenizer_class"))
    if settings.get("add_bos_token") is False:
        return definition
    with naming(directory):
        pipeline = Pipeline(definition)
    before, after = pipeline.template.around(True)
    if known and not before:
        prefix = [_inserted(pipeline, token, directory) for token in known.own_prefix]
        ending = [Inserted(id_, pipeline.tokens[id_], 0) for id_ in after]
        template = template_of([*prefix, Slot(0, 0), *ending], [*prefix, Slot(0, 0), Slot(1, 0), *ending])
        settings = settings | {FILE_TEMPLATE: pipeline.components["post_processor"]}
        return replace(with_components(definition, post_processor=template), settings=settings)
    if not (before or after):
        stop(
            f"{directory}: its class {quote(name)} is the model's own code, which may add tokens that tokenizer.json "
            f"does not; name {os.path.join(directory, 'tokenizer.json')} to run that file alone, with --bos if need be",
            TokenizerError,
        )
    return definition


def _inserted(pipeline: Pipeline, token: str, directory: str) -> Inserted:
    if (id_ := pipeline.token_to_id(token)) is None:
        raise TokenizerError(
            f"{directory}: its class puts {token} before each text, and no file has that token; "
            "download the model's tokenizer_config.json"
        )
    return Inserted(id_, token, 0)
