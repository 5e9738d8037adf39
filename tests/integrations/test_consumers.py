"""Libraries that take a tokenizer really run with the stand-in, on tiny models, and give what the original gives."""

import subprocess
import sys

import pytest
import transformers
from support import GPT2, PROSE, located, optional_module

import tokcli

pytestmark = pytest.mark.slow
BERT, T5, SMOLLM2 = "google-bert/bert-base-uncased", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [line[:200] for line in PROSE.read_text().splitlines() if line.strip()][:16]
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture(autouse=True)
def torch():
    return optional_module("torch")


def same_with_both(name, run, **options):
    original = transformers.AutoTokenizer.from_pretrained(located(name), **options)
    results = []
    for tokenizer in (tokcli.for_transformers(original), original):
        transformers.set_seed(0)
        results.append(run(tokenizer))
    assert results[0] == results[1]
    return results[0]


def causal_model(tokenizer):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **TINY))


def two_steps(directory):
    return {
        "output_dir": directory,
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "report_to": "none",
    }


def as_lists(batch):
    return {name: tensor.tolist() for name, tensor in batch.items()}


def test_the_collators():
    def padded(tokenizer):
        return as_lists(
            transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)(list(map(tokenizer, TEXTS)))
        )

    def masked(tokenizer):
        return as_lists(transformers.DataCollatorForLanguageModeling(tokenizer)(list(map(tokenizer, TEXTS))))

    def translated(tokenizer):
        examples = [tokenizer(text, text_target=text[:40]) for text in TEXTS]
        return as_lists(transformers.DataCollatorForSeq2Seq(tokenizer)(examples))

    for name, run in ((BERT, padded), (BERT, masked), (T5, translated)):
        assert len(same_with_both(name, run)["input_ids"]) == len(TEXTS)


def test_trainer(tmp_path):
    optional_module("accelerate")

    def train(tokenizer):
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**TINY))
        examples = [{**tokenizer(text), "label": number % 2} for number, text in enumerate(TEXTS)]
        arguments = transformers.TrainingArguments(**two_steps(tmp_path))
        return (
            transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
            .train()
            .training_loss
        )

    assert same_with_both(BERT, train) > 0


def test_trls_trainer(tmp_path):
    trl, datasets = optional_module("trl"), optional_module("datasets")
    chats = [[{"role": "user", "content": "Go on."}, {"role": "assistant", "content": text}] for text in TEXTS]

    def train(tokenizer):
        data, arguments = (
            datasets.Dataset.from_dict({"messages": chats}),
            trl.SFTConfig(**two_steps(tmp_path), bf16=False),
        )
        return (
            trl.SFTTrainer(causal_model(tokenizer), arguments, train_dataset=data, processing_class=tokenizer)
            .train()
            .training_loss
        )

    assert same_with_both(SMOLLM2, train) > 0


def test_a_token_classification_pipeline():
    def tag(tokenizer):
        model = transformers.BertForTokenClassification(transformers.BertConfig(**TINY, num_labels=3))
        return transformers.pipeline("token-classification", model, tokenizer=tokenizer, aggregation_strategy="first")(
            TEXTS[:4]
        )

    assert all(same_with_both(BERT, tag))


def test_generate_with_a_streamer_and_stop_strings():
    def generate(tokenizer):
        model, prompt = causal_model(tokenizer).eval(), tokenizer(["Once upon a"], return_tensors="pt")
        free = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0]
        streamer = transformers.TextIteratorStreamer(tokenizer)
        stop = {"stop_strings": [tokenizer.decode(free[6:8])], "tokenizer": tokenizer}
        stopped = model.generate(**prompt, max_new_tokens=12, do_sample=False, streamer=streamer, **stop)[0]
        assert len(stopped) < len(free)
        return "".join(streamer), tokenizer.decode(stopped)

    streamed, decoded = same_with_both(GPT2, generate)
    assert streamed == decoded


MAP = """
import datasets, sys, tokcli, transformers
tokenizer = tokcli.for_transformers(sys.argv[1])
if sys.argv[2] == "used":
    tokenizer(["a", "b c"], padding=True, truncation=True, return_offsets_mapping=True)
data = datasets.Dataset.from_dict({"text": sys.argv[3:]})
def encode(batch):
    return tokenizer(batch["text"], truncation=True, max_length=20)
first, second = (data.map(encode, batched=True, num_proc=count) for count in (2, None))
expected = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[3:], truncation=True, max_length=20)
assert list(first["input_ids"]) == list(second["input_ids"]) == expected["input_ids"]
print(first._fingerprint, data.map(encode, batched=True, num_proc=2)._fingerprint)
"""


def test_datasets_map_has_a_stable_fingerprint():
    optional_module("datasets")
    runs = [
        subprocess.run([sys.executable, "-c", MAP, BERT, state, *TEXTS], stdout=subprocess.PIPE, text=True, check=True)
        for state in ("new", "used")
    ]
    assert len({fingerprint for run in runs for fingerprint in run.stdout.split()}) == 1
