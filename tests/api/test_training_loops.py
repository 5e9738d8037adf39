"""Batches in real training loops. Run this file to try every loop on every size of cluster, which takes minutes."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
from support import PROSE, lines_of, optional_module

import tokcli

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("training_run.py")


def torchrun(ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = ["--master-addr", "127.0.0.1", "--master-port", server.getsockname()[1], "--nproc-per-node", ranks]
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, (*place, SCRIPT, *arguments))]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)


def check_runs(tokenizer, source, directory, loop, runs):
    """Each run is its ranks, its workers and the step at which it is killed. Together they are an unbroken run."""
    batches, expected, found = (
        tokcli.causal_batches(tokenizer, source, batch_size=8, length=64, shuffle=True),
        [],
        defaultdict(list),
    )
    for epoch in range(2):
        batches.set_epoch(epoch)
        expected += [sorted(batch["input_ids"].tolist()) for batch in batches]
    for ranks, workers, kill_at in runs:
        result = torchrun(
            ranks, tokenizer, source, directory, "--loop", loop, "--workers", workers, "--kill-at", kill_at
        )
        assert bool(result.returncode) == (kill_at >= 0), result.stderr[-3000:]
    for step, rows in (json.loads(line) for log in directory.glob("rows-*") for line in lines_of(log)):
        found[step] += rows
    assert [sorted(found[step]) for step in range(len(found))] == expected
    return len(expected)


def test_a_killed_run_goes_on_with_other_ranks_and_workers(trained, tmp_path):
    optional_module("transformers")
    tokcli.encode_files(PROSE, trained, unit="line", output=tmp_path / "a.bin")
    assert check_runs(trained, tmp_path / "a.bin", tmp_path, "torch", [(2, 0, 2), (1, 2, -1)]) > 4


def test_a_loader_that_accelerate_has_prepared_is_refused(trained):
    accelerate, data = optional_module("accelerate"), optional_module("torch.utils.data")
    batches = tokcli.padded_batches(trained, texts=["a"] * 64, batch_size=4)
    loader = data.DataLoader(batches, batch_size=None)
    prepared = accelerate.Accelerator(cpu=True).prepare(loader)
    with pytest.raises(tokcli.UsageError, match="leave their DataLoader out"):
        list(prepared)
    assert len(list(batches.track(loader))) == 16


def test_the_row_of_a_rank_that_has_none_left_changes_no_weight(trained, tmp_path):
    torch, run = optional_module("torch"), optional_module("training_run")
    (batch,) = tokcli.causal_batches(trained, texts=["a"], batch_size=1, length=8, rank=1, world_size=2)
    model = run.new_model(tmp_path / "log", -1)
    model(**{name: torch.from_numpy(array) for name, array in batch.items()}).loss.backward()
    assert {float(weights.grad.abs().max()) for weights in model.parameters()} == {0}


def test_a_model_keeps_packed_documents_apart():
    torch, name = optional_module("torch"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = optional_module("transformers").AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = tokcli.load(name)
    texts = ["The ferry leaves at noon.", "def add(a, b):\n    return a + b", "Paris is the capital of France.", "Yes."]

    @torch.no_grad()
    def loss(batch):
        return float(model(**{name: torch.from_numpy(array) for name, array in batch.items()}).loss)

    (alone,) = tokcli.padded_batches(tokenizer, texts=texts, batch_size=4, eos=True)
    alone["labels"] = alone["input_ids"] * alone["attention_mask"] - 100 * (1 - alone["attention_mask"])
    (packed,) = tokcli.padded_batches(tokenizer, texts=texts, batch_size=2, pack=20)
    (joined,) = tokcli.causal_batches(tokenizer, texts=texts, batch_size=1, length=40)
    losses = [loss(batch) for batch in (alone, packed, joined, joined | {"attention_mask": joined["document_ids"] > 0})]
    assert losses[1:3] == pytest.approx([losses[0]] * 2, abs=1e-3) and losses[3] != pytest.approx(losses[0], abs=0.05)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (trainer := tokcli.Trainer(vocab_size=600)).add_file(PROSE)
        trainer.train().save(tokenizer := Path(scratch, "tokenizer.json"))
        tokcli.encode_files(PROSE, tokenizer, unit="line", output=(stored := Path(scratch, "a.bin")))
        trials = {
            "torch": (stored, [(2, 1, 2), (1, 3, 5), (4, 2, -1)]),
            "accelerate": (PROSE, [(2, 0, 2), (1, 2, -1)]),
            "trainer": (stored, [(2, 0, 2), (1, 2, -1)]),
        }
        for loop in sys.argv[1:] or trials:
            (directory := Path(scratch, loop)).mkdir()
            count = check_runs(tokenizer, trials[loop][0], directory, loop, trials[loop][1])
            print(f"{loop}: {count} steps with the rows of an unbroken run", flush=True)
