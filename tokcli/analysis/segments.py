"""How one text is tokenized: the tokens, and every step on the way to them."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tokcli.analysis.vocabulary import Vocabulary
from tokcli.kernels.rows import IGNORED
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.models.unigram import Unigram
from tokcli.pipeline.added_tokens import FindTokens
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.spec import Json
from tokcli.pipeline.steps import run_steps
from tokcli.runtime.encoder import Encoder, warn_of_dropped
from tokcli.text.byte_alphabet import unspell
from tokcli.text.readable import readable


def tokenized(vocabulary: Vocabulary, encoder: Encoder, text: str, *, add_special: bool) -> Json:
    before, after = vocabulary.pipeline.template.around(add_special)
    ids, dropped = encoder.encode_text(text.encode())
    if dropped:
        warn_of_dropped(dropped)
    ids = [*before, *ids, *after]
    return {"text": text, "ids": ids, "segments": list(_segments(vocabulary, ids, None))}


def conversation(vocabulary: Vocabulary, text: str, ids: list[int], labels: list[int]) -> Json:
    return {"text": text, "ids": ids, "labels": labels, "segments": list(_segments(vocabulary, ids, labels))}


def _segments(vocabulary: Vocabulary, ids: list[int], labels: Sequence[int] | None) -> Iterator[Json]:
    """Return a segment for each token, but keep tokens together that share a character."""
    pipeline, decoder = vocabulary.pipeline, codecs.getincrementaldecoder("utf-8")("surrogateescape")
    texts, ends = [vocabulary.texts.get(id_, b"?") for id_ in ids], [0]
    for at, data in enumerate(texts, 1):
        decoder.decode(data)
        if not decoder.getstate()[0] or at == len(texts):
            ends.append(at)
    for start, end in pairwise(ends):
        first = ids[start]
        kind = "unknown" if first == pipeline.model.unk_id else "special" if first in pipeline.special_ids else "normal"
        segment = {"text": readable(b"".join(texts[start:end])), "ids": ids[start:end], "kind": kind}
        yield segment if labels is None else segment | {"learned": labels[start] != IGNORED}


def explanation(vocabulary: Vocabulary, text: str) -> Json:
    """Return the pieces after each stage that changes them, and what the model does with each word."""
    pipeline = vocabulary.pipeline.splitter
    steps, stages = pipeline.steps, [{"stage": "input", "pieces": [readable(text)]}]
    count, first = len(pipeline.normalizer), next(iter(steps), None)
    start = int(isinstance(first, FindTokens))  # the normalizer comes after the search for raw tokens
    pieces = [Piece(text, lead=1)]
    for name, end in (("added tokens", start), ("normalizer", start + count), ("pre-tokenizer", len(steps))):
        pieces = run_steps(steps[:end], Piece(text, lead=1))
        is_spelled = pipeline.is_byte_level and end == len(steps)
        shown = [
            readable(unspell(piece.text) if is_spelled and piece.token_id is None else piece.text) for piece in pieces
        ]
        if shown != stages[-1]["pieces"]:
            stages.append({"stage": name, "pieces": shown})
    words = dict.fromkeys(piece.text for piece in pieces if piece.token_id is None)
    return {"stages": stages, "words": [_word(vocabulary, word) for word in words]}


def _word(vocabulary: Vocabulary, word: str) -> Json:
    pipeline, model = vocabulary.pipeline, vocabulary.pipeline.model
    ids = [id_ for id_, _, _ in model.tokenize(word)]
    described: Json = {
        "word": readable(unspell(word) if pipeline.is_byte_level else word),
        "tokens": vocabulary.entries(ids),
    }
    if isinstance(model, Bpe | FastBpe):
        described["merges"] = [
            {
                "rank": rank,
                "left": vocabulary.text_of(left),
                "right": vocabulary.text_of(right),
                "result": vocabulary.text_of(result),
            }
            for rank, left, right, result in model.merges_applied(word)
        ]
    if isinstance(model, Unigram):
        described["scores"] = [model.unk_score if id_ == model.unk_id else model.scores[id_] for id_ in ids]
    return described
