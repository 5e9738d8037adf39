"""Whether one tokenizer can take another's place in a trained model."""

from tokcli.analysis.vocabulary import Vocabulary
from tokcli.errors import plural
from tokcli.formats.equivalence import Comparison
from tokcli.kernels.blocks import Documents
from tokcli.pipeline.spec import Json
from tokcli.text.readable import quoted
from tokcli.text.sample_strings import sample_strings

_EXAMPLES = 4
_TEXTS = 3000


def compare(first: Vocabulary, second: Vocabulary) -> Json:
    """Tokens are matched by their spelling; or by their text, where the two spell text differently."""
    by_spelling = all(_word_start(one) == _word_start(first) for one in (first, second))
    old, new = (
        {key: id_ for id_, key in (one.pipeline.tokens if by_spelling else one.texts).items()}
        for one in (first, second)
    )
    moved = sorted((id_, new[key]) for key, id_ in old.items() if new.get(key, id_) != id_)
    lost = len(old.keys() - new.keys())
    more_rows = max(second.pipeline.vocab_size - first.pipeline.vocab_size, 0)
    untrained = len(new.keys() - old.keys())
    keeps_ids = not moved and not lost
    difference = _difference(first, second) if keeps_ids else None
    if not keeps_ids:
        verdict = (
            f"No: {plural(len(moved), 'id')} moved and {plural(lost, 'token')} gone, so embeddings must be rebuilt"
        )
    elif untrained:
        need = f"the embedding needs {plural(more_rows, 'more row')}" if more_rows else "their rows are untrained"
        verdict = f"Not as it is: every id is kept, but for {plural(untrained, 'new token')} {need}"
    else:
        verdict = "Yes: every id is kept" + (f", though ids differ for {difference}" if difference else "")
    return {
        "shared_tokens": len(old) - lost,
        "only_in_first": lost,
        "only_in_second": untrained,
        "moved_ids": len(moved),
        "moved_examples": [
            f"{quoted(first.texts[before], 20)} {before} → {after}" for before, after in moved[:_EXAMPLES]
        ],
        "keeps_ids": keeps_ids,
        "can_replace": keeps_ids and not untrained,
        "splits_alike": keeps_ids and not difference,
        "verdict": verdict,
    }


def _word_start(vocabulary: Vocabulary) -> tuple[bool, bytes, bytes]:
    decoder = vocabulary.pipeline.decoder
    return vocabulary.pipeline.is_byte_level, decoder.spell_alone("▁a"), decoder.spell_alone("##a</w>")


def _difference(first: Vocabulary, second: Vocabulary) -> str | None:
    if first.pipeline.template.around(True) != second.pipeline.template.around(True):
        return "any text, by the BOS and EOS around it"
    comparison = Comparison(first.pipeline, second.pipeline)
    texts = sample_strings()[:_TEXTS] + [
        token.content for one in (first, second) for token in one.pipeline.added.values()
    ]
    comparison.check(Documents.of([text.encode() for text in texts]))
    found = comparison.smallest_difference()
    text = found.text if found else next((text for _, text in comparison.library_differences()), None)
    return None if text is None else quoted(text, 30)
