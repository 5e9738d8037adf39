"""Programs that know nothing of tokcli, each with and without the switch. It fails if their results differ.

usage: switch.py [--documents N] [--vllm FOLDER]

It needs torch, accelerate, datasets, trl, sentence-transformers and langchain-text-splitters. vLLM pins another torch,
so it has a folder of its own. A time includes loading the tokenizer and the model, but no import.
"""

import argparse
import gc
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from inputs import corpus

BERT, CHAT = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}
Programs = Iterator[tuple[str, Callable[[], Any]]]


def chat_of(texts: list[str]) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def require_engine(tokenizer: Any, is_on: bool) -> None:
    if (type(tokenizer("a").encodings) is list) == is_on:
        sys.exit("the switch had no effect; install tokcli, so that its start-up hook is there")


def libraries(texts: list[str], is_on: bool) -> Programs:
    import datasets
    import transformers as tf
    from langchain_text_splitters import RecursiveCharacterTextSplitter, TokenTextSplitter
    from sentence_transformers import SentenceTransformer
    from transformers import AutoTokenizer, Trainer, pipeline
    from trl import SFTConfig, SFTTrainer

    steps = {"max_steps": 4, "per_device_train_batch_size": 2, "use_cpu": True, "report_to": "none"}
    steps |= {"output_dir": ".", "save_strategy": "no"}

    def trainer() -> Any:
        tokenizer = AutoTokenizer.from_pretrained(BERT)
        data = datasets.Dataset.from_dict({"text": texts, "label": [len(text) % 2 for text in texts]})
        data = data.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
        model = tf.BertForSequenceClassification(tf.BertConfig(**TINY))
        run = Trainer(model, tf.TrainingArguments(**steps), train_dataset=data, processing_class=tokenizer)
        return run.train().training_loss, data.data

    def sft() -> Any:
        tokenizer = AutoTokenizer.from_pretrained(CHAT)
        chats = [chat_of(texts[at : at + 2]) for at in range(0, len(texts) // 2, 2)]
        model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=len(tokenizer), **TINY))
        data, config = datasets.Dataset.from_dict({"messages": chats}), SFTConfig(**steps, bf16=False, max_length=128)
        run = SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
        return run.train().training_loss, run.train_dataset.data

    def embed() -> Any:
        return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts[: len(texts) // 100]).tolist()

    def tag() -> Any:
        model = tf.BertForTokenClassification(tf.BertConfig(**TINY, num_labels=3))
        tagger = pipeline("token-classification", model, tokenizer=BERT, aggregation_strategy="first")
        return tagger([text[:500] for text in texts[: len(texts) // 20]])

    def mapped() -> Any:
        tokenizer, data = AutoTokenizer.from_pretrained(CHAT), datasets.Dataset.from_dict({"text": texts})
        return None, data.map(lambda batch: tokenizer(batch["text"]), batched=True, num_proc=2).data

    def split() -> Any:
        make = RecursiveCharacterTextSplitter.from_huggingface_tokenizer
        splitter = make(AutoTokenizer.from_pretrained(BERT), chunk_size=128, chunk_overlap=16)
        return list(map(splitter.split_text, texts[: len(texts) // 10]))

    def split_by_tiktoken() -> Any:
        return list(map(TokenTextSplitter("cl100k_base", chunk_size=128, chunk_overlap=16).split_text, texts))

    require_engine(tf.BertTokenizer(), is_on)
    for name, program in {
        "Trainer": trainer,
        "SFTTrainer": sft,
        "SentenceTransformer.encode": embed,
        "A token-classification pipeline": tag,
        "datasets.map(num_proc=2)": mapped,
        "LangChain's splitter, on transformers": split,
        "LangChain's splitter, on tiktoken": split_by_tiktoken,
    }.items():
        tf.set_seed(0)
        yield name, program


def vllm(texts: list[str], is_on: bool) -> Programs:
    from vllm import SamplingParams
    from vllm.config import DeviceConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.renderers import ChatParams, TokenizeParams
    from vllm.renderers.registry import renderer_from_config
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    model = EngineArgs(model=CHAT, tokenizer_mode="tokcli" if is_on else "auto").create_model_config()
    config, renderers = VllmConfig(model_config=model, device_config=DeviceConfig("cpu")), []

    def render(chats: list[Any]) -> Any:
        options = ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tokenize": False})
        _, prompts = renderers[0].render_chat(chats, options, TokenizeParams(None, add_special_tokens=False))
        return [list(prompt["prompt_token_ids"]) for prompt in prompts]

    def load() -> Any:
        renderers.append(renderer := renderer_from_config(config))
        tokenizer = renderer.tokenizer
        first = [render([chat_of(["Hello"])]) for _ in range(4)]  # Each copy in its pool gets a first call.
        return type(tokenizer).__name__, sorted(tokenizer.get_vocab().items()), tokenizer.all_special_ids, first

    def stream() -> Any:
        pieces = []
        for at, ids in enumerate(outputs):
            options = SamplingParams(skip_special_tokens=at % 2 == 0, spaces_between_special_tokens=at % 4 == 1)
            request = EngineCoreRequest(str(at), ids[:8], None, options, None, 0.0, None, None, None)
            detokenizer = IncrementalDetokenizer.from_new_request(renderers[0].tokenizer, request)
            for id_ in ids[8:]:
                detokenizer.update([id_], False)
                pieces.append(detokenizer.get_next_output_text(False, True))
        return pieces

    yield "vLLM: loading, and the first chats", load
    require_engine(renderers[0].tokenizer, is_on)
    yield (
        "vLLM: chats of three messages",
        lambda: render([chat_of(texts[at : at + 3]) for at in range(len(texts) // 8)]),
    )
    long_chat = chat_of(texts[: len(texts) // 10 | 1])
    yield f"vLLM: ten turns of a chat of {len(render([long_chat])[0]):,} tokens", lambda: render([long_chat] * 10)
    outputs = render([chat_of([text, "Naïve 猫 👍"]) for text in texts[: len(texts) // 4]])
    yield f"vLLM: streaming {sum(map(len, outputs)):,} tokens", stream
    renderers[0].shutdown()


def run_programs(name: str, documents: int, is_on: bool) -> None:
    with corpus("english.jsonl").open() as lines:
        texts = [json.loads(line)["text"] for line in islice(lines, documents)]
    results = {}
    for title, program in {"libraries": libraries, "vllm": vllm}[name](texts, is_on):
        gc.collect()
        started = time.perf_counter()
        result = program()
        seconds = time.perf_counter() - started
        whole = [part.to_pydict() if hasattr(part, "to_pydict") else part for part in result]
        results[title] = seconds, hashlib.sha256(repr(whole).encode()).hexdigest()
    with open("results.json", "w") as file:
        json.dump(results, file)


def results_of(name: str, documents: int, is_on: bool, variables: dict[str, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, f"--documents={documents}", f"--run={name}", *["--on"] * is_on]
        done = subprocess.run(command, cwd=scratch, env=os.environ | QUIET | variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        with open(os.path.join(scratch, "results.json")) as file:
            return json.load(file)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--documents", type=int, default=2000)
    parser.add_argument("--vllm", type=os.path.abspath)
    parser.add_argument("--run", help=argparse.SUPPRESS)
    parser.add_argument("--on", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return run_programs(options.run, options.documents, options.on)
    runs = {"libraries": ({"TOKCLI_PATCH": "0"}, {"TOKCLI_PATCH": "1"})}
    if options.vllm:
        path = os.pathsep.join(filter(None, (options.vllm, os.environ.get("PYTHONPATH"))))
        runs["vllm"] = ({"TOKCLI_PATCH": "0", "PYTHONPATH": path},) * 2
    print("| Program | Without | With | Ratio |\n|---|---:|---:|---:|")
    for name, (off, on) in runs.items():
        theirs, ours = results_of(name, options.documents, False, off), results_of(name, options.documents, True, on)
        for title, (seconds, digest) in theirs.items():
            if title not in ours or ours[title][1] != digest:
                sys.exit(f"{title}: the results differ")
            print(
                f"| {title} | {seconds:.2f} s | {ours[title][0]:.2f} s | {seconds / ours[title][0]:.1f} |", flush=True
            )
    return print("Each result is the same with the switch and without.")


if __name__ == "__main__":
    main()
