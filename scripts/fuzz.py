"""Coverage-guided fuzzing of the kernels and of our parsers. Run it with `make fuzz`.

Bad input may give a TokcliError and nothing else; where a kernel has a Python definition, the two must agree.
"""

import contextlib
import copy
import io
import json
import os
import struct
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import atheris
import orjson

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "tests"))
with atheris.instrument_imports(include=["tokcli"]):
    import in_memory

    import tokcli
    import tokcli.corpus.readers.json_values
    import tokcli.corpus.readers.tables
    import tokcli.formats.version_2
    from tokcli.api.trainer import Trainer
    from tokcli.core.limits import LIMITS
    from tokcli.corpus.options import ERROR_POLICIES, UNITS
    from tokcli.dataset.formats import FORMATS
    from tokcli.engine.counter import CounterPlan, WordCounter
    from tokcli.engine.kernels import backend
    from tokcli.engine.kernels.blocks import Documents
    from tokcli.engine.kernels.records import field_texts
    from tokcli.engine.pipeline.charsmap import Charsmap
    from tokcli.engine.pipeline.pipeline import Pipeline
    from tokcli.engine.pipeline.stages import Stages
    from tokcli.engine.pipeline.steps import BEHAVIORS, Split
    from tokcli.engine.text.pattern import Pattern
    from tokcli.engine.text.pattern_syntax import Parser
    from tokcli.formats.tokenizer_json import read_tokenizer_json, tokenizer_json

Choices = atheris.FuzzedDataProvider
SAMPLE = "The ferry's late: 10 minutes.\n  Le bac est en retard, déjà. 渡船晚了 <s> aaa aaaa\n"
RECIPES = [
    {},
    *({"preset": name} for name in ("qwen2", "llama", "bert", "t5", "fastbpe", "roberta")),
    {"model": "word"},
]
PATTERN_PARTS = [*"ab.|()[]^$*+?{},-\\ é1", "(?:", "(?i)", "(?=", "(?!", "(?<=", "(?>", r"\s", r"\p{L}", "&&", "{1,3}"]
PATTERN_PARTS += [r"\1", r"\b", r"\R", r"\X", "(?x)"]
ODD_VALUES = [None, True, -1, 0, 3, 1 << 20, 1 << 63, 0.5, "", "a", "▁", "2.0", [], [[]], ["a", 1], {}, {"Regex": "a*"}]


def trained(recipe: dict[str, Any], text: str, size: int) -> Pipeline:
    trainer = Trainer(vocab_size=size, min_frequency=1, jobs=1, **recipe)
    trainer.add_text(text)
    return trainer.train()._pipeline


def on_both_backends(work: Callable[[], object]) -> None:
    results = []
    for name in ("python", "native"):
        os.environ["TOKCLI_BACKEND"] = name
        backend.is_native.cache_clear()
        try:
            results.append(work())
        except tokcli.TokcliError as error:
            results.append(type(error))
    assert results[0] == results[1], results


def rest(choices: Choices) -> bytes:
    return bytes(choices.ConsumeBytes(choices.remaining_bytes()))


def fuzz_encoding(choices: Choices) -> None:
    pipeline = choices.PickValueInList(PIPELINES)
    errors = "bytes" if pipeline.carries_bytes else "replace"
    unit, sizes = choices.PickValueInList(list(UNITS)), [choices.ConsumeIntInRange(16, 99) for _ in range(2)]
    data = rest(choices)
    options = {"format": "bin", "input_format": "raw", "unit": unit, "errors": errors}
    on_both_backends(lambda: b"".join(in_memory.encode(pipeline, data, block_size=sizes.pop(), **options)))


def fuzz_decoding(choices: Choices) -> None:
    pipeline, format_ = choices.PickValueInList(PIPELINES), choices.PickValueInList(list(FORMATS))
    skip_special, size = choices.ConsumeBool(), choices.ConsumeIntInRange(1, 99)
    options, data = {"format": format_, "skip_special": skip_special, "block_size": size}, rest(choices)
    on_both_backends(lambda: in_memory.decode(pipeline, data, ends_lines=True, **options))


def fuzz_training(choices: Choices) -> None:
    recipe, size = choices.PickValueInList(RECIPES), choices.ConsumeIntInRange(1, 330)
    text = rest(choices)[:200].decode(errors="replace")
    on_both_backends(lambda: tokenizer_json(trained(recipe, text, size)))


def fuzz_reading(choices: Choices) -> None:
    options = {
        "input_format": choices.PickValueInList(["text", "json", "csv", "tsv"]),
        "unit": choices.PickValueInList(list(UNITS)),
        "separator": choices.PickValueInList([None, None, "a\n"]),
        "field": choices.PickValueInList([None, "a", "1", "2", "a.1"]),
        "errors": choices.PickValueInList(list(ERROR_POLICIES)),
        "block_size": choices.ConsumeIntInRange(1, 99),
    }
    start = choices.PickValueInList(
        [b"", b"a,text\n", b"a\ttext\n", b'{"a":"', b'[{"text":"', b"\x1f\x8b\x08", b"\xff\xfe"]
    )
    in_memory.documents(start + rest(choices), **options)


def fuzz_json_fields(choices: Choices) -> None:
    line = choices.PickValueInList([b"", b'{"text":"', b'{"text":"%b","a":' % (b"x" * 60)]) + rest(choices)
    if found := field_texts(line, "text"):
        assert list(found.texts()) == [json.loads(record)["text"].encode() for record in io.BytesIO(line)]


def fuzz_patterns(choices: Choices) -> None:
    source = "".join(choices.PickValueInList(PATTERN_PARTS) for _ in range(choices.ConsumeIntInRange(1, 14)))
    source = Parser(source, fancy=True).respell() if choices.ConsumeBool() else source
    cut = Split(Pattern.parse(source), choices.PickValueInList(list(BEHAVIORS)), invert=choices.ConsumeBool())
    data = rest(choices)[:100]

    def words() -> object:
        counter = WordCounter(CounterPlan(Stages([cut], [])))
        counter.count(Documents.of([data]))
        return list(counter.words())

    on_both_backends(words)


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    for key in keys[:12]:
        yield value, key
        yield from places(value[key])


def fuzz_tokenizer_files(choices: Choices) -> None:
    document = orjson.loads(choices.PickValueInList(FILES))
    for _ in range(choices.ConsumeIntInRange(1, 3)):
        (holder, key), (other, other_key) = (choices.PickValueInList(list(places(document))) for _ in range(2))
        holder[key] = copy.deepcopy(choices.PickValueInList([other[other_key], *ODD_VALUES]))
    text = SAMPLE + rest(choices).decode(errors="replace")

    def results() -> object:
        pipeline = Pipeline(read_tokenizer_json(orjson.dumps(document)))
        tokenizer = tokcli.Tokenizer(pipeline)
        ids = tokenizer.encode(text)
        return ids, tokenizer.encode_detailed(text, "a"), tokenizer.decode(ids), tokenizer_json(pipeline)

    on_both_backends(results)


def fuzz_character_maps(choices: Choices) -> None:
    blob = b"\0\4\0\0" + (rest(choices) * 1100)[:1100]
    with contextlib.suppress(ValueError, struct.error):
        Charsmap(blob).rewrite(SAMPLE)


def fuzz(data: bytes) -> None:
    choices = Choices(data)
    with contextlib.suppress(tokcli.TokcliError):
        choices.PickValueInList(TARGETS)(choices)


warnings.simplefilter("ignore", tokcli.TokcliWarning)
LIMITS.ids_worth_a_table = 0
TARGETS = [value for name, value in globals().items() if name.startswith("fuzz_")]
PIPELINES = [trained(recipe, SAMPLE, 330) for recipe in RECIPES]
FILES = list(map(tokenizer_json, PIPELINES))

if __name__ == "__main__":
    atheris.Setup(sys.argv, fuzz)
    atheris.Fuzz()
