"""--with-weights, on checkpoints that the safetensors library writes and reads back."""

import os
import pickle
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import CODE, PROSE, call, hf, read_json, write_json

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.formats.safetensors import Rewritten, read_shard

SIZE, WIDTH = 401, 6
EMBEDDING, INDEX = "model.embed_tokens.weight", "model.safetensors.index.json"
USUAL = {EMBEDDING: (SIZE, WIDTH), "model.layers.0.mlp.up_proj.weight": (9, WIDTH), "lm_head.weight": (SIZE, WIDTH)}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Its last ids are <unk>, <s>, </s>, <pad>, <mask> and two placeholders, so pruning moves them all."""
    path = tmp_path_factory.mktemp("tokenizer")
    call("train", PROSE, "--vocab-size", SIZE, "--specials-last", "--reserve", 2, "-o", path)
    return path


@pytest.fixture
def model(tokenizer, tmp_path):
    def make(shapes=USUAL, dtype=np.float32, **config):
        shutil.copytree(tokenizer, path := tmp_path / "model")
        rng = np.random.default_rng(0)
        tensors = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        write_json(path / "config.json", {"vocab_size": SIZE} | config)
        return path

    return make


def extend(source, *flags, add=20, status=0):
    out = source.parent / "out"
    result = call(
        "train", CODE, "--extend", source, "--add", add, "--with-weights", "-o", f"{out}/", *flags, status=status
    )
    return result.err if status else out


def prune(source, size=300):
    out = source.parent / "out"
    call("train", CODE, "--prune", source, "--vocab-size", size, "--with-weights", "-o", f"{out}/")
    return out, {int(old): new for old, new in read_json(out / "id_map.json")["old_to_new"].items()}


def weights(directory):
    return {name: one for path in directory.glob("*.safetensors") for name, one in load_file(path).items()}


@pytest.fixture(scope="module")
def start(tokenizer):
    """It gives a new token's row: the mean of its pieces by their bytes, drawn towards the average of all."""
    spelling = hf(tokenizer / "tokenizer.json").id_to_token

    def row(rows, pieces):
        mean = np.average(rows[pieces].astype(float), 0, [len(spelling(piece)) for piece in pieces])
        average = rows[:SIZE].astype(float).mean(0)
        return (average + (mean - average) / len(pieces) ** 0.2).astype(rows.dtype)

    return row


def contents(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_new_token_starts_from_the_mean_of_its_pieces(model, start, dtype):
    LIMITS.weights_block = 100
    source = model(USUAL | {"final_logits_bias": (1, SIZE), "lm_head.bias": (SIZE,)}, dtype)
    before, old = contents(source), weights(source)
    new = weights(out := extend(source))
    pieces = read_json(out / "id_map.json")["new_to_old"].values()
    for name in (EMBEDDING, "lm_head.weight", "lm_head.bias", "final_logits_bias"):
        was, now = (one[name][0] if name == "final_logits_bias" else one[name] for one in (old, new))
        expected = np.concatenate([was, [start(was, ids) for ids in pieces]])
        assert (now.dtype, now.tobytes(), len(now)) == (dtype, expected.tobytes(), SIZE + 20)
    assert new["model.layers.0.mlp.up_proj.weight"].tobytes() == old["model.layers.0.mlp.up_proj.weight"].tobytes()
    assert read_json(out / "config.json")["vocab_size"] == SIZE + 20
    assert contents(source) == before


@pytest.mark.parametrize("seed", range(20))
def test_any_rows_along_any_axis(seed, tmp_path):
    rng, LIMITS.weights_block = random.Random(seed), 1 + seed * 7
    shapes = [[rng.randrange(4) for _ in range(rng.randrange(3))] for _ in range(4)]
    axes = {str(at): rng.randint(0, len(shape)) for at, shape in enumerate(shapes[:2])}
    for name, axis in axes.items():
        shapes[int(name)].insert(axis, 5)
    numbers = np.random.default_rng(seed)
    old = {str(at): numbers.integers(99, size=shape).astype(rng.choice("efd")) for at, shape in enumerate(shapes)}
    save_file(old, tmp_path / "old")
    blends = [{id_: rng.choice((0.25, 0.5)) for id_ in rng.sample(range(5), count)} for count in range(4)]
    sources = rng.choices([*range(5), *blends], k=rng.randint(1, 9))
    (tmp_path / "new").write_bytes(b"".join(Rewritten(read_shard(str(tmp_path / "old")), axes, sources, [3])))
    for name, axis in axes.items():
        was = np.moveaxis(old[name].astype(float), axis, 0)
        shares = [{row: 1} if isinstance(row, int) else row for row in sources]
        rows = [was[3] * (1 - sum(row.values())) + sum(was[id_] * row[id_] for id_ in row) for row in shares]
        old[name] = np.stack(rows, axis).astype(old[name].dtype)
    np.testing.assert_equal(load_file(tmp_path / "new"), old)


def test_every_id_of_the_configs_follows_and_is_kept(model):
    source = model()
    ids = {"eos_token_id": [396, 398], "pad_token_id": -1, "image_token_index": 390, "top_k": 396}
    codec = {"vocab_size": 2048, "eos_token_id": 396}
    write_json(source / "config.json", {"text_config": ids, "codec_config": codec, "type_vocab_size": 2})
    lists = {
        "bad_words_ids": [[389.0, "388"]],
        "forced_decoder_ids": [[1, None], [395, 395]],
        "lang_to_id": {"en": 387},
    }
    write_json(source / "generation_config.json", lists | {"sequence_bias": [[[386], 396]], "max_new_tokens": 396})
    out, new = prune(source, 290)
    assert read_json(out / "config.json") == {
        "text_config": ids
        | {"eos_token_id": [new[396], new[398]], "image_token_index": new[390], "bos_token_id": new[395]}
        | {"vocab_size": 290},
        "codec_config": codec,
        "type_vocab_size": 2,
    }
    assert read_json(out / "generation_config.json") == {
        "bad_words_ids": [[new[389], new[388]]],
        "forced_decoder_ids": [[1, None], [395, new[395]]],
        "lang_to_id": {"en": new[387]},
        "sequence_bias": [[[new[386]], 396]],
        "max_new_tokens": 396,
    }
    old, pruned = hf(source / "tokenizer.json"), hf(out / "tokenizer.json")
    for id_ in range(386, 391):
        assert [token.id for token in pruned.model.tokenize(old.id_to_token(id_))] == [new[id_]]
    np.testing.assert_array_equal(weights(out)[EMBEDDING], weights(source)[EMBEDDING][list(new)])


@pytest.mark.parametrize(("add", "rows"), [(20, 448), (50, 512)])
def test_padding_is_filled_before_the_table_grows(model, start, add, rows):
    old = weights(source := model({EMBEDDING: (448, WIDTH)}, vocab_size=448))[EMBEDDING]
    new = weights(out := extend(source, add=add))[EMBEDDING]
    assert len(new) == read_json(out / "config.json")["vocab_size"] == rows
    np.testing.assert_allclose(new[SIZE], start(old, read_json(out / "id_map.json")["new_to_old"][str(SIZE)]), 1e-5)
    assert {row.tobytes() for row in new[SIZE + add :]} <= {row.tobytes() for row in old[SIZE:]}


def test_a_row_that_only_the_config_names_survives(model):
    out, _ = prune(source := model({EMBEDDING: (448, WIDTH)}, vocab_size=448, image_token_id=410))
    config = read_json(out / "config.json")
    assert config["vocab_size"] == 320
    np.testing.assert_array_equal(weights(out)[EMBEDDING][config["image_token_id"]], weights(source)[EMBEDDING][410])


def test_an_added_token_that_had_no_row_gets_one(model):
    assert len(weights(extend(model({EMBEDDING: (SIZE - 1, WIDTH)}, vocab_size=SIZE - 1)))[EMBEDDING]) == SIZE + 20


def test_what_only_has_the_vocabularys_size_stays(model):
    alike = {"model.layers.0.mlp.down_proj.weight": (WIDTH, SIZE), "embeddings.position_embeddings.weight": (SIZE, 2)}
    new = weights(extend(model(USUAL | alike, intermediate_size=SIZE)))
    assert {name: new[name].shape for name in alike} == alike and len(new["lm_head.weight"]) == SIZE + 20


def test_an_unknown_name_counts_where_nothing_else_has_the_size(model):
    assert weights(extend(model({"table": (SIZE, WIDTH), "scores": (WIDTH, SIZE)})))["scores"].shape == (
        WIDTH,
        SIZE + 20,
    )


def test_an_unknown_name_is_not_guessed_at(model):
    source = model(USUAL | {"classifier.weight": (SIZE, WIDTH)}, id2label=dict.fromkeys(range(SIZE), "label"))
    assert "no telling whether ids index classifier.weight" in extend(source, status=1)
    assert len(weights(extend(source, "--allow-lossy"))["classifier.weight"]) == SIZE


def shard(source):
    tensors, places = load_file(source / "model.safetensors"), {}
    (source / "model.safetensors").unlink()
    for number, name in enumerate(tensors):
        places[name] = f"model-{number}.safetensors"
        save_file({name: tensors[name]}, source / places[name])
    write_json(source / INDEX, {"metadata": {"total_size": 1, "total_parameters": 811 * WIDTH}, "weight_map": places})
    return source


def test_shards_and_what_comes_along(model):
    source = shard(model())
    along = [
        "LICENSE",
        "modeling_own.py",
        "sentence_bert_config.json",
        "2_Dense/config.json",
        "2_Dense/model.safetensors",
    ]
    stale = ["pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "onnx/config.json", "vocab.json"]
    for name in along + stale:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    write_json(source / "modules.json", [{"path": ""}, {"path": "2_Dense"}, {"path": "3_Normalize"}])
    (source / "chat_template.jinja").write_text("{{ messages }}")
    old, new = contents(source), contents(out := extend(source))
    assert new.keys() == old.keys() - set(stale) | {"id_map.json"}
    assert all(new[name] == old[name] for name in (*along, "modules.json", "chat_template.jinja"))
    count = sum(tensor.size for tensor in weights(out).values())
    assert read_json(out / INDEX) == read_json(source / INDEX) | {
        "metadata": {"total_size": 4 * count, "total_parameters": count}
    }


def test_convert_starts_added_and_claimed_tokens_from_their_text(model, start, tmp_path):
    source, out = model(eos_token_id=396), tmp_path / "out"
    write_json(source / "generation_config.json", {"eos_token_id": 396})
    edits = {"claim": "<|end|>", "add_token": "the end", "eos_token": "<|end|>"}
    summary = tokcli.convert(source, f"{out}/", with_weights=True, **edits)
    assert str(out / "model.safetensors") in summary.files
    base, old, new = tokcli.load(source), weights(source)[EMBEDDING], weights(out)[EMBEDDING]
    for id_, text in ((399, "<|end|>"), (SIZE, "the end")):
        np.testing.assert_allclose(new[id_], start(old, base.encode(text)), atol=1e-6)
    np.testing.assert_array_equal(np.delete(new, [399, SIZE], 0), np.delete(old, 399, 0))
    assert read_json(out / "config.json")["eos_token_id"] == 399
    assert read_json(out / "generation_config.json")["eos_token_id"] == [399, 396]


def test_the_trainer_writes_what_the_command_does(model, tmp_path):
    trainer = tokcli.Trainer(extend=(source := model()), add=20, with_weights=True)
    trainer.add_file(CODE)
    tokenizer = pickle.loads(pickle.dumps(trainer.train()))
    tokenizer.save(f"{tmp_path}/python/")
    assert contents(tmp_path / "python") == contents(extend(source))
    with pytest.raises(tokcli.UsageError, match="writes a model's directory"):
        tokenizer.save(tmp_path / "tokenizer.json")
    with pytest.raises(tokcli.UsageError, match="needs a model, and a Tokenizer is not one"):
        tokcli.Trainer(prune=tokenizer, with_weights=True)
    save_file({EMBEDDING: np.zeros((SIZE, 2), np.float32)}, source / "model.safetensors")
    with pytest.raises(tokcli.InputError, match="has changed since"):
        tokenizer.save(f"{tmp_path}/late/")
    assert not (tmp_path / "late").exists()


def renamed(name):
    return lambda source: (source / "model.safetensors").rename(source / name)


def written(name, content):
    return lambda source: (source / name).write_text(content)


def holding(tensors):
    return lambda source: save_file(
        {name: np.zeros(*one) for name, one in tensors.items()}, source / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (renamed("pytorch_model.bin"), "write it with save_pretrained"),
        (renamed("q4.gguf"), "is quantized"),
        (renamed("weights.safetensors"), "rename it"),
        (renamed("notes"), "has no model.safetensors"),
        (written("adapter_config.json", "{}"), "merge_and_unload"),
        (written("config.json", '{"text_config": {"quantization_config": {"bits": 4}}}'), "quantize the result"),
        (written("config.json", '{"vocab_size": 500}'), "a vocab_size of 500, and its weights 401"),
        (written("config.json", "{"), "config.json: not valid JSON"),
        (written("modules.json", "{}"), "expected a list of modules"),
        (written("model.safetensors", "version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (written("model.safetensors", ""), "no safetensors file"),
        (lambda source: os.truncate(source / "model.safetensors", 9000), "has 9,000 bytes, and its header says"),
        (lambda source: (source / "config.json").unlink(), "has no config.json"),
        (lambda source: (shard(source) / "model-1.safetensors").unlink(), "lacks 'model-1.safetensors'"),
        (holding({EMBEDDING: ((SIZE, 2), np.int8)}), "embed_tokens.weight holds I8"),
        (holding({EMBEDDING: ((SIZE, 2),), "layers.0.up.qweight": ((2, 2),)}), "has the tensor layers.0.up.qweight"),
        (holding({EMBEDDING: ((300, 2),)}), "no tensor has a row for each of its 401 tokens"),
        (holding({EMBEDDING: ((SIZE + 8, 2),), "lm_head.weight": ((SIZE, 2),)}), "several vocabularies"),
        (
            lambda source: [holding({EMBEDDING: ((9000, 2),)})(source), write_json(source / "config.json", {})],
            "8,599 rows",
        ),
    ],
)
def test_a_refusal_comes_before_any_text_is_read(model, tmp_path, damage, message):
    damage(source := model())
    (corpus := tmp_path / "bad.txt").write_bytes(b"text \xff")
    flags = "--extend", source, "--add", 5, "--with-weights", "-o", f"{tmp_path}/out/"
    assert message in call("train", corpus, *flags, status=1).err
    assert not (tmp_path / "out").exists()


def test_the_output_is_a_directory_of_its_own(model, tmp_path):
    before = contents(source := model())
    train = "train", CODE, "--extend", source, "--add", 5, "--with-weights"
    assert "new or an empty directory" in call(*train, "-o", source, "--allow-lossy", status=1).err
    assert "new or an empty directory" in call("convert", source, source, "--with-weights", status=1).err
    assert "-o DIR/" in call(*train, status=2).err
    assert "end " in call("convert", source, tmp_path / "x.json", "--with-weights", status=2).err
    assert "--to gguf" in call("convert", source, f"{tmp_path}/x/", "--to", "gguf", "--with-weights", status=2).err
    assert "needs --extend or --prune" in call("train", CODE, "--with-weights", status=2).err
    assert contents(source) == before


_DYING = """
import os, signal, sys
from tokcli.cli.main import main
from tokcli.storage.local import LocalStore, PendingFile

owner, name = (PendingFile, "close") if sys.argv.pop() == "writing" else (LocalStore, "move")
number, calls, original = int(sys.argv.pop()), [], getattr(owner, name)

def dying(*arguments):
    calls.append(original(*arguments))
    if len(calls) == 2:
        os.kill(os.getpid(), number)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
setattr(owner, name, dying)
main()
"""


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
@pytest.mark.parametrize("stage", ["writing", "naming"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_an_interrupted_run_leaves_no_half_model(model, tmp_path, name, stage):
    source, out, number = shard(model()), tmp_path / "out", getattr(signal, name)
    command = ["convert", str(source), f"{out}/", "--special", "<new>", "--with-weights"]
    assert subprocess.run([sys.executable, "-c", _DYING, *command, str(int(number)), stage]).returncode == -number
    if name == "SIGINT":
        assert not out.exists()
    elif stage == "naming":
        assert not (out / "config.json").exists()
    else:
        assert {path.name[0] for path in out.iterdir()} == {"."}
        call(*command)
        assert len(weights(out)[EMBEDDING]) == SIZE + 1 and not list(out.glob(".*"))
