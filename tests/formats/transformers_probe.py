"""What AutoTokenizer makes of a directory. transformers 4 runs this file in a process of its own."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

TRANSFORMERS_4 = Path(sys.prefix) / "transformers-4"
SETTINGS = [
    *(f"{role}_token{end}" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask") for end in ("", "_id")),
    *("padding_side", "truncation_side", "model_max_length", "model_input_names", "pad_token_type_id", "vocab_size"),
    *("chat_template", "clean_up_tokenization_spaces", "split_special_tokens", "special_tokens_map", "all_special_ids"),
    *("add_prefix_space", "do_lower_case", "src_lang", "tgt_lang", "language", "task", "is_fast"),
]
PAIRS = [["The ferry left at noon.", "Où est l'été, Zoë?"], ["It came back", "at 12:30, with 猫 on board"]]
CHAT = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "Good day."}]


def ids(tokenizer, texts):
    return tokenizer(texts)["input_ids"]


def behaviour(tokenizer):
    """Return the public settings, a padded batch of pairs, and a chat."""
    seen = {name: getattr(tokenizer, name, None) for name in SETTINGS}
    seen["size"], seen["own_key"] = len(tokenizer), tokenizer.init_kwargs.get("own_key")
    seen["add_prefix_space"] = bool(seen["add_prefix_space"])  # some classes say None for False
    # Some classes of version 4 put flags of their own on a mask that no config lists, so its effect is compared.
    added = tokenizer.added_tokens_decoder.items()
    seen["added"] = {str(id_): repr(token) for id_, token in added if token.content != tokenizer.mask_token}
    seen["masked"] = tokenizer(f"a  {tokenizer.mask_token} b{tokenizer.mask_token}")["input_ids"]
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    seen["batch"] = dict(tokenizer(*PAIRS, padding=True))
    seen["decoded"] = tokenizer.batch_decode(seen["batch"]["input_ids"], skip_special_tokens=True)
    if tokenizer.chat_template:
        seen["chat"] = tokenizer.apply_chat_template(CHAT, tokenize=True, return_dict=True)["input_ids"]
    return json.loads(json.dumps(seen))


def answer(requests):
    """Each request is the name of a function above, a directory, and more arguments."""
    import transformers

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        load = transformers.AutoTokenizer.from_pretrained
        return [globals()[name](load(str(directory)), *more) for name, directory, *more in requests]


def ask(version, requests):
    from support import unavailable

    if version == 5:
        return answer(requests)
    if not TRANSFORMERS_4.exists():
        unavailable("transformers 4 is absent; run make setup")
    given = json.dumps(requests, default=str)
    result = subprocess.run([sys.executable, __file__], input=given, text=True, stdout=subprocess.PIPE, check=True)
    return json.loads(result.stdout)


if __name__ == "__main__":
    sys.path.insert(0, str(TRANSFORMERS_4))
    from transformers import __version__

    assert __version__.startswith("4.57.")
    json.dump(answer(json.load(sys.stdin)), sys.stdout)
