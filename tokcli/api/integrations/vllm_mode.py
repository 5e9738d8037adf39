"""`--tokenizer-mode tokcli`: vLLM's mode `hf`, with the switch on. vLLM imports this only when the mode is chosen."""

from typing import Any

import tokenizers.decoders
from vllm.tokenizers.hf import CachedHfTokenizer

from tokcli.api.integrations.switch import Replacement, patch
from tokcli.api.integrations.tokenizers_stream import DecodeStream

# For a few models, vLLM looks the loader up and then goes round it. So the switch is turned here.
Replacement(tokenizers.decoders, {"DecodeStream": DecodeStream})
patch()


class Loader(CachedHfTokenizer):  # type: ignore[misc]
    """Loads what the mode `hf` does, which never takes Mistral's own library."""

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        return super().from_pretrained(*arguments, **{"mistral_format": False, **options})
