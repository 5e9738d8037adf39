"""What goes around each document: the tokenizer's own template, a BOS and an EOS, and padding."""

from tokcli.errors import UsageError, require_range
from tokcli.kernels.rows import MAX_LENGTH, RowTemplate
from tokcli.pipeline.pipeline import Pipeline


def row_template(
    pipeline: Pipeline, *, add_special: bool, bos: bool, eos: bool, max_length: int | None, pad_id: int | None = None
) -> RowTemplate:
    """With `bos` or `eos`, each document has one: the post-processor's, the text's own, or a new one."""
    require_range("--max-length", max_length, 1, MAX_LENGTH)
    before, after = pipeline.template.around(add_special)
    bos_id = pipeline.required_role("bos", "--bos") if bos else None
    eos_id = pipeline.required_role("eos", "--eos") if eos else None
    before = before[before[:1] == [bos_id] :]
    after = after[: len(after) - (after[-1:] == [eos_id])]
    bos_id, eos_id = None if bos_id in before else bos_id, None if eos_id in after else eos_id
    template = RowTemplate(before, after, bos_id, eos_id, pad_id, max_length)
    inserted = len(template.head) + len(template.tail)
    if max_length is not None and max_length < max(inserted, 1):
        raise UsageError(f"--max-length {max_length} leaves no room for text; give {inserted + 1} or more")
    return template
