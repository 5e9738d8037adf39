"""Conversations to ids and labels, beside transformers, which gives only the ids; packing them; and rollouts."""

import json
import statistics
import sys
import tempfile
import time
import timeit
from functools import partial
from itertools import islice
from pathlib import Path

import transformers
from inputs import corpus
from processes import TOKCLI, cost_of
from race import tokenizer_path

import tokcli

_PEER = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
chats = [json.loads(line)["messages"] for line in open(sys.argv[2], "rb")]
with open(sys.argv[3], "w") as output:
    for at in range(0, len(chats), 1000):
        for ids in tokenizer.apply_chat_template(chats[at : at + 1000])["input_ids"]:
            print(json.dumps({"input_ids": ids}), file=output)
"""
_CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
_ROUND = [
    {"role": "user", "content": "Is it raining?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Sunny"},
    {"role": "assistant", "content": "No."},
]


def have_same_ids(first: Path, second: Path) -> bool:
    with first.open() as ours, second.open() as theirs:
        return all(json.loads(a)["input_ids"] == json.loads(b)["input_ids"] for a, b in zip(ours, theirs, strict=True))


def rollout_turns(model: Path) -> None:
    """A turn after 100,000 tokens, beside rendering and encoding the conversation again."""
    tokenizer, peer = tokcli.load(model), transformers.AutoTokenizer.from_pretrained(model)
    lines = (line for line in corpus("english.txt").open(encoding="utf-8") if line.strip())
    rollout, seconds = tokenizer.rollout([_ROUND[0]]), []
    while len(rollout.ids) < 100_000:
        sampled = [*tokenizer.encode("".join(islice(lines, 12)).strip()), rollout.stop_ids[0]]
        question, start = {"role": "user", "content": "".join(islice(lines, 4))}, time.perf_counter()
        rollout.add_sampled(sampled)
        rollout.add_messages([question])
        seconds.append(time.perf_counter() - start)
    first, last = statistics.median(seconds[1:21]), statistics.median(seconds[-20:])
    print(
        f"\nA turn of a rollout takes {first * 1e3:.2f} ms at the start, and {last * 1e3:.2f} ms after 100,000 tokens."
    )
    for name, encode in (
        ("transformers", partial(peer.apply_chat_template, rollout.messages, add_generation_prompt=True)),
        (
            "encode_chat",
            partial(tokenizer.encode_chat, rollout.messages, add_generation_prompt=True, with_labels=False),
        ),
    ):
        again = min(timeit.repeat(encode, number=1, repeat=5))
        print(
            f"Rendering and encoding again with {name} takes {again * 1e3:.0f} ms, or {again / last:.0f} times as long."
        )


def main(scratch: Path) -> None:
    model, chats = tokenizer_path("qwen").parent, corpus("chats.jsonl")
    if not model.exists():
        print(f"Chat is left out: there is no {model}")
        return
    encode, ours, theirs = [TOKCLI, "encode", "--chat", "-t", model], scratch / "ours.jsonl", scratch / "theirs.jsonl"
    commands = {
        "transformers": [sys.executable, "-c", _PEER, model, chats, theirs],
        "tokcli": [*encode, chats, "-o", ours],
        "tokcli, `--pack 2048`": [
            *encode,
            chats,
            "--pack",
            2048,
            "--summary",
            scratch / "packed.json",
            "-o",
            scratch / "packed.jsonl",
        ],
    }
    costs = [
        min(runs) for runs in zip(*([cost_of(command) for command in commands.values()] for _ in range(2)), strict=True)
    ]
    print("| Way | Time | Ratio | Memory |\n|---|---|---|---|")
    for name, cost in zip(commands, costs, strict=True):
        print(f"| {name} | {cost.seconds:.1f} s | {costs[0].seconds / cost.seconds:.1f} | {cost.megabytes:.0f} MB |")
    packed = json.loads((scratch / "packed.json").read_bytes())
    print(f"\nThe packed rows are {packed['tokens'] / packed['rows'] / 2048:.2%} full.")
    for count in (4, 1000, 2500, 5000):
        (scratch / "calls.jsonl").write_text(5 * (json.dumps(_ROUND * (count // 4)) + "\n"))
        seconds = cost_of([*encode, scratch / "calls.jsonl", "-j", 1, "-o", scratch / "out.jsonl"]).seconds
        print(f"Five conversations of {count:,} messages with tool calls take {seconds:.1f} s.")
    rollout_turns(model)
    sys.exit(0 if have_same_ids(ours, theirs) else "the ids differ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
