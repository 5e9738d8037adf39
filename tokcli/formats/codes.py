"""The codes of subword-nmt and fastBPE: merges over characters, with </w> for a word's end, and no ids."""

from collections.abc import Iterable

from tokcli.core.errors import flag, note, quote
from tokcli.engine.models.bpe import WORD_END, Bpe, FastBpe
from tokcli.engine.pipeline.added_tokens import AddedToken
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.presets import PRESETS, split
from tokcli.engine.pipeline.spec import Spec
from tokcli.formats.bare_files import Merges, splittable_merges
from tokcli.formats.companion import companion_file, with_companion
from tokcli.formats.model_json import by_id, checked_vocab
from tokcli.formats.registry import Export, Format, cannot_hold, kind_of

_LATIN_1 = [chr(point) for point in (*range(0x21, 0x7F), *range(0xA1, 0x100))]


def read_codes(merges: Merges, vocab: dict[str, int]) -> Definition:
    """They are applied as their own tools apply them: words end only at spaces, and any merge may be used.

    The ids are those of the vocabulary, if there is one; what else the codes can make comes after them.
    """
    preset, pairs = PRESETS["fastbpe"], list(dict.fromkeys(merges.pairs()))  # of equal merges, the first counts
    if not vocab:
        note(
            f"{merges.path} has no vocabulary, so characters beyond its own and Latin-1 are unknown; give "
            f"{flag('--vocab')}"
        )
    specials = [token for token in preset.specials if token in vocab or not vocab or token == "<unk>"]
    made, ends_apart = ["".join(pair) for pair in pairs], _ends_apart(merges, pairs)
    spelled = {*(vocab.keys() - set(specials) or _LATIN_1), *made}
    letters = sorted({char for token in spelled for char in token.removesuffix(WORD_END)})
    tokens = dict.fromkeys((*specials, *_in_both_places(letters), *made, *_in_both_places(made * ends_apart)))
    new = (token for token in tokens if token not in vocab)
    vocab = vocab | {token: id_ for id_, token in enumerate(new, max(vocab.values(), default=-1) + 1)}
    components = preset.components | {"pre_tokenizer": split(r"[ \r\n]+", "Removed")}
    return Definition(
        FastBpe(vocab, pairs, "<unk>", ends_apart=ends_apart), components, tuple(map(AddedToken, specials))
    )


def read_codes_with_companion(merges: Merges, spec: Spec) -> Definition:
    vocab, pairs = checked_vocab(spec.get("vocab", dict), "vocab"), list(dict.fromkeys(merges.pairs()))
    return with_companion(
        FastBpe(vocab, pairs, spec.optional("unk_token", str), ends_apart=_ends_apart(merges, pairs)), spec
    )


def _ends_apart(merges: Merges, pairs: list[tuple[str, str]]) -> bool:
    """In subword-nmt's version 0.1, </w> starts as a symbol by itself."""
    return merges.header in ("", "#version: 0.1") and any(right == WORD_END for _, right in pairs)


def _in_both_places(tokens: Iterable[str]) -> list[str]:
    return [form for token in tokens if not token.endswith(WORD_END) for form in (token, token + WORD_END)]


def write_subword_nmt(pipeline: Pipeline, name: str) -> Export:
    model = _checked_model(pipeline, "subword-nmt")
    lines, losses = splittable_merges(model.merges, "subword-nmt")
    return _export(
        pipeline, name, [f"#version: {'0.1' if getattr(model, 'ends_apart', False) else '0.2'}", *lines], losses
    )


def write_fastbpe(pipeline: Pipeline, name: str) -> Export:
    model = _checked_model(pipeline, "fastBPE")
    if getattr(model, "ends_apart", False):
        cannot_hold("fastBPE", "codes of subword-nmt's version 0.1")
    lines, losses = splittable_merges(model.merges, "fastBPE")
    by_result: dict[str, str] = {}
    repeats = [line for line in lines if by_result.setdefault(line.replace(" ", ""), line) != line]
    losses += [f"fastBPE allows one merge for each token, and {quote(line)} is a second" for line in repeats[:1]]
    return _export(pipeline, name, [f"{line} 0" for line in by_result.values()], losses)  # it ignores the counts


def _checked_model(pipeline: Pipeline, format_: str) -> Bpe | FastBpe:
    model = pipeline.model
    if isinstance(model, FastBpe):
        return model
    if not isinstance(model, Bpe) or model.suffix != WORD_END or model.prefix or pipeline.is_byte_level:
        cannot_hold(
            format_,
            f"this {kind_of(model)} model, only BPE over characters with {WORD_END}, as {flag('--preset', 'fastbpe')} "
            "trains",
        )
    return model


def _export(pipeline: Pipeline, name: str, lines: list[str], losses: list[str]) -> Export:
    content, model = "".join(f"{line}\n" for line in lines).encode(), pipeline.model
    companion = companion_file(name, content, pipeline, unk_token=model.unk_token, vocab=by_id(model.vocab))
    return Export({name: content} | companion, losses)


FASTBPE, SUBWORD_NMT = Format(write=write_fastbpe), Format(write=write_subword_nmt)
