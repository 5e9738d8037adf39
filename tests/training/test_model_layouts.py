"""--with-weights on a tiny random model of each layout, as transformers writes, loads and runs it."""

import pytest
from support import CODE, PROSE, call, lines_of, optional_module, read_json

import tokcli
from tokcli.formats.loading import load_pipeline

pytestmark = pytest.mark.slow

_LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = _LAYERS | {"num_key_value_heads": 2}
_BART = {"d_model": 16} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 1024}
# Each has the model's class, the tokenizer's preset, the type of the weights, and the config.
LAYOUTS = {
    "untied": ("LlamaForCausalLM", "llama", "bfloat16", _DECODER | {"intermediate_size": 900}),
    "padded": ("Qwen2ForCausalLM", "qwen2", "float16", _DECODER | {"vocab_size": 1024, "tie_word_embeddings": True}),
    "positions": ("GPT2LMHeadModel", "gpt2", "float32", {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 900}),
    "output bias": ("BertForMaskedLM", "bert", "float32", _LAYERS),
    "positions from pad": ("RobertaForMaskedLM", "roberta", "float32", _LAYERS),
    "bias in a row": ("BartForConditionalGeneration", "roberta", "bfloat16", _BART),
    "encoder and decoder": ("T5ForConditionalGeneration", "t5", "float32", _T5),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def source(request, tmp_path_factory):
    torch, transformers = optional_module("torch"), optional_module("transformers")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    (name, preset, dtype, settings), path = LAYOUTS[request.param], tmp_path_factory.mktemp("model")
    call(
        "train",
        PROSE,
        "--min-frequency=1",
        "--preset",
        preset,
        "--vocab-size",
        900,
        *["--specials-last"] * (preset != "roberta"),
        "-o",
        path,
    )
    tokenizer, kind = tokcli.load(path), getattr(transformers, name)
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": tokenizer.pad_id}
    ids |= {"decoder_start_token_id": tokenizer.eos_id} if "Conditional" in name else {}
    model = kind(kind.config_class(**{"vocab_size": 900} | ids | settings))
    for tensor in (*model.parameters(), getattr(model, "final_logits_bias", torch.zeros(1))):
        tensor.data.normal_(std=0.3)  # A bias starts as zeros, in which no order shows.
    model.to(getattr(torch, dtype)).save_pretrained(path, max_shard_size="30KB")
    return path, kind


def loaded(path, kind):
    model, problems = kind.from_pretrained(path, output_loading_info=True)
    assert not any(problems.values()), problems
    return model.eval().requires_grad_(False), optional_module("transformers").AutoTokenizer.from_pretrained(path)


def logits(model, ids):
    ids = optional_module("torch").tensor([ids])
    return model.float()(ids, **({"labels": ids} if model.config.is_encoder_decoder else {})).logits[0]


def test_pruning_keeps_the_logits(source, tmp_path):
    (path, kind), torch = source, optional_module("torch")
    call("train", PROSE, "--prune", path, "--vocab-size", 750, "--with-weights", "-o", tmp_path)
    new_ids = {int(old): new for old, new in read_json(tmp_path / "id_map.json")["old_to_new"].items()}
    (old, old_tokenizer), (new, new_tokenizer) = loaded(path, kind), loaded(tmp_path, kind)
    assert new.dtype == old.dtype and new.config.eos_token_id == new_ids[old.config.eos_token_id]
    words = " ".join(lines_of(PROSE)[:20]).split()
    text = " ".join([word for word in words if set(old_tokenizer.encode(f"a {word}")) <= new_ids.keys()][:30])
    before, after = old_tokenizer.encode(f"a {text}"), new_tokenizer.encode(f"a {text}")
    assert len(before) > 30 and after == [new_ids[id_] for id_ in before]
    torch.testing.assert_close(logits(new, after)[:, :750], logits(old, before)[:, list(new_ids)])


def test_extending_keeps_the_logits_and_starts_from_means(source, tmp_path):
    (path, kind), torch = source, optional_module("torch")
    call("train", CODE, "--extend", path, "--add", 60, "--with-weights", "-o", tmp_path)
    (old, _), (new, tokenizer) = loaded(path, kind), loaded(tmp_path, kind)
    text = CODE.read_text(encoding="utf-8")[:2000]
    assert tokenizer.encode(text) == tokcli.load(tmp_path).encode(text)
    texts = load_pipeline(str(path)).token_bytes()
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        was, now = (getattr(model, layer)().weight for model in (old, new))
        pieces = read_json(tmp_path / "id_map.json")["new_to_old"].values()
        average = was[:900].double().mean(0)
        by_bytes = ([id_ for id_ in ids for _ in texts[id_] or b" "] for ids in pieces)
        means = (was[ids].double().mean(0) for ids in by_bytes)
        rows = [average + (mean - average) / len(ids) ** 0.2 for mean, ids in zip(means, pieces, strict=True)]
        torch.testing.assert_close(now[900:960], torch.stack(rows).to(was.dtype), rtol=1e-6, atol=1e-9)
    ids = list(range(300, 340))
    torch.testing.assert_close(logits(new, ids)[:, :900], logits(old, ids)[:, :900])
