"""What goes around each document of training data where the user has not said."""

from tokcli.errors import UsageError, stop
from tokcli.kernels.rows import RowTemplate
from tokcli.pipeline.pipeline import Pipeline


def with_separator(template: RowTemplate, pipeline: Pipeline, role: str) -> RowTemplate:
    """Have each document end in the EOS or start with the BOS, if the tokenizer has one and does not add it itself."""
    id_ = pipeline.role_id(role)
    if id_ is None or id_ in (template.tail if role == "eos" else template.head):
        return template
    if template.max_length is not None and template.max_length <= len(template.head) + len(template.tail):
        raise UsageError(f"rows of {template.max_length} tokens leave no room for text; allow more")
    return template._replace(eos=id_) if role == "eos" else template._replace(bos=id_)


def without_doubles(template: RowTemplate, pipeline: Pipeline) -> RowTemplate:
    """Let a BOS or an EOS that the text spells take the place of the one that the tokenizer adds."""
    if template.bos is None and template.before == [pipeline.role_id("bos")]:
        template = template._replace(before=[], bos=template.before[0])
    if template.eos is None and template.after == [pipeline.role_id("eos")]:
        template = template._replace(after=[], eos=template.after[0])
    return template


def stop_without_separator(role: str, purpose: str, other_way: str) -> None:
    problem = f"this tokenizer has no {role.upper()} token to {purpose}"
    stop(f"{problem}; name one with --{role}-token, or {other_way}", UsageError)
