"""Trains a tiny Llama under torchrun, logs each rank's rows, and goes on from its checkpoint if there is one."""

import argparse
import json
import os
import signal
from pathlib import Path

import torch
import transformers
from torch.utils.data import DataLoader

import tokcli

GLOBAL_BATCH, LENGTH, EPOCHS = 8, 64, 2


def new_batches(tokenizer, source, ranks):
    return tokcli.causal_batches(tokenizer, source, batch_size=GLOBAL_BATCH // ranks, length=LENGTH, shuffle=True)


def new_model(log, kill_at):
    """The model counts its steps in a buffer, so that any checkpoint has the number."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=600, **sizes))
    model.register_buffer("step", torch.zeros((), dtype=torch.int64))

    def note(model, arguments, batch):
        if model.step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        rows = batch["input_ids"][(batch["labels"] >= 0).any(1)]
        with log.open("a") as stream:
            print(json.dumps([int(model.step), rows.tolist()]), file=stream)
        model.step += 1

    model.register_forward_pre_hook(note, with_kwargs=True)
    return model


def by_hand(model, batches, loader, checkpoint, uses_accelerate):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        batches.load_state_dict(saved["position"])
    if uses_accelerate:
        from accelerate import Accelerator

        parallel, optimizer = Accelerator(cpu=True).prepare(model, optimizer)
    else:
        torch.distributed.init_process_group("gloo")
        parallel = torch.nn.parallel.DistributedDataParallel(model)
    for epoch in range(batches.epoch, EPOCHS):
        batches.set_epoch(epoch)
        for batch in batches.track(loader):
            optimizer.zero_grad()
            parallel(**batch).loss.backward()
            optimizer.step()
            if os.environ["RANK"] == "0":
                torch.save({"model": model.state_dict(), "position": batches.state_dict()}, checkpoint)
            torch.distributed.barrier()


def with_trainer(model, batches, loader, directory):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            loader.set_epoch = batches.set_epoch
            return loader

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        directory, num_train_epochs=EPOCHS, save_steps=1, save_total_limit=2, **quiet
    )
    Trainer(model, arguments, train_dataset=batches).train(any(directory.glob("checkpoint-*")) or None)


def main():
    parser = argparse.ArgumentParser()
    for name in ("tokenizer", "source", "directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--loop", choices=("torch", "accelerate", "trainer"), default="torch")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--kill-at", type=int, default=-1)
    given = parser.parse_args()
    batches = new_batches(given.tokenizer, given.source, int(os.environ["WORLD_SIZE"]))
    loader = DataLoader(batches, batch_size=None, num_workers=given.workers)
    model = new_model(given.directory / f"rows-{os.getpid()}.jsonl", given.kill_at)
    if given.loop == "trainer":
        with_trainer(model, batches, loader, given.directory)
    else:
        by_hand(model, batches, loader, given.directory / "checkpoint.pt", given.loop == "accelerate")
    assert all(weights.isfinite().all() for weights in model.parameters())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
