"""Fitting a model to a new vocabulary: which tensors its ids index, and where each of their new rows comes from."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence

from tokcli.core.errors import InputError, note, plural, quote, stop
from tokcli.engine.encoder import EncoderPlan
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import Json
from tokcli.formats.checkpoint import CONFIG, GENERATION_CONFIG, INDEX, Checkpoint, open_checkpoint, quantized
from tokcli.formats.model_config import other_sizes, text_section, with_ids
from tokcli.formats.safetensors import FLOATS, Rewritten, Row
from tokcli.formats.saving import check_model_type

# These are the names that the models of transformers give to tables of tokens, to output layers and to their biases.
_BY_TOKEN = re.compile(
    r"(.*\.)?(final_logits_bias|(embed_tokens\w*|(word|tok|token)_embeddings?|tokens_embed|embed_in|embeddings?|wte"
    r"|shared|\w*lm_head(\.linear)?|embed_out|head|output|output_layer|output_projection|proj_out|decoder|predictions"
    r"|vocab_projector|lm_loss)\.(weight|bias))"
)
# Positions, and the matrices and norms of a numbered layer, have sizes of their own.
_NOT_BY_TOKEN = re.compile(r".*(position|wpe).*|(?!.*(embed|head|vocab))(.*\.)?\d+\..*(weight|bias)")

_LARGEST_MULTIPLE = 128  # No hardware gains from more.
_MOST_PADDING = 2048  # Models are padded with up to about a thousand rows.
_LOW_IDS = 256
_SHRINKING = 0.2  # Anything from 0.15 to 0.25 does about as well, and 0.5 can do harm.
_AVERAGED = 1024  # So many rows stand for all.


def open_weights(name: str | None, load: Callable[[str], Pipeline]) -> "Weights":
    """The tokenizer is loaded from the directory of the weights, so that the two are of one revision."""
    checkpoint = open_checkpoint(name)
    return Weights(checkpoint, load(checkpoint.directory))


class Weights:
    """A checkpoint, checked against its tokenizer."""

    def __init__(self, checkpoint: Checkpoint, base: Pipeline) -> None:
        self._checkpoint, self.base, self._config = checkpoint, base, checkpoint.configs[CONFIG]
        self._tensors = {name: one for shard in checkpoint.shards.values() for name, one in shard.tensors.items()}
        self._rows = self._count_rows()
        self._known = min(base.vocab_size, self._rows)  # The ids below this have a token and a row.
        self._axes = self._find_axes()
        self._named: set[int] = set()  # by the configs
        for config in checkpoint.configs.values():
            with_ids(config, self._note_id, dict.fromkeys((base.vocab_size, self._rows), 0))
        # RoBERTa's family counts positions from the id of PAD, which therefore must not move.
        pad = text_section(self._config).get("pad_token_id")
        has_positions = any("position" in name for name in self._tensors)
        self._pinned = range(pad + 1 if has_positions and type(pad) is int and pad < _LOW_IDS else 0)

    @property
    def needed_ids(self) -> frozenset[int]:
        """Pruning has to keep these tokens."""
        return frozenset(self.base.tokens.keys() & {*self._named, *self._pinned})

    def fitted(
        self, pipeline: Pipeline, new_to_old: Mapping[int, list[int]], old_to_new: Mapping[int, int]
    ) -> dict[str, bytes | Rewritten]:
        """Return the model's files for this tokenizer. The maps are those of extending and of pruning, or empty."""
        checkpoint, base = self._checkpoint, self.base
        check_model_type(pipeline, checkpoint.directory)
        sources = self._token_rows(pipeline, new_to_old, old_to_new)
        moved = dict(old_to_new)
        for id_ in sorted(id_ for id_ in self._named if id_ >= base.vocab_size):  # The model uses it with no token.
            moved[id_] = len(sources)
            sources.append(id_)
        if self._rows > base.vocab_size:
            # Padding stays padding, which the model has learned never to predict, and keeps the table's alignment.
            size = len(sources) + -len(sources) % math.gcd(self._rows, _LARGEST_MULTIPLE)
            size = size if old_to_new else max(size, self._rows)
            sources += (
                id_ if base.vocab_size <= id_ < self._rows else self._rows - 1 for id_ in range(len(sources), size)
            )
        sizes = {base.vocab_size: pipeline.vocab_size, self._rows: len(sources)}
        configs = {
            name: with_ids(one, lambda id_: moved.get(id_, id_), sizes) for name, one in checkpoint.configs.items()
        }
        text_section(configs[CONFIG])["vocab_size"] = len(sources)  # Left out, it would be the class's default.
        self._set_roles(configs, pipeline, moved)
        typical = range(0, self._known, max(self._known // _AVERAGED, 1))
        shards = {name: Rewritten(shard, self._axes, sources, typical) for name, shard in checkpoint.shards.items()}
        if checkpoint.shard_index:
            configs[INDEX] = self._new_index(checkpoint.shard_index, list(shards.values()), len(sources))
        carried = dict(checkpoint.carried)
        if pipeline.definition.settings.get("chat_template") != base.definition.settings.get("chat_template"):
            carried.pop("chat_template.json", None)
        note(f"Fitted {', '.join(self._axes)} to the vocabulary: {self._rows:,} rows before, {len(sources):,} after")
        return {
            **shards,
            **carried,
            **{name: f"{json.dumps(one, indent=2)}\n".encode() for name, one in configs.items()},
        }

    def _count_rows(self) -> int:
        """The tensors know best, since a config may leave the size to its class."""
        name, least = self._checkpoint.name, len(self.base.model.tokens.keys() - self.base.added.keys())
        tables = {
            tensor.shape[0]: key
            for key, tensor in self._tensors.items()
            if _BY_TOKEN.fullmatch(key) and not _NOT_BY_TOKEN.fullmatch(key) and len(tensor.shape) == 2
        }
        tables = {rows: key for rows, key in tables.items() if rows >= least}
        if len(tables) > 1:
            found = " and ".join(f"{key} has {rows:,} rows" for rows, key in tables.items())
            raise InputError(f"{name}: {found}, so it has several vocabularies; adapt it by hand, with the id map")
        declared = text_section(self._config).get("vocab_size")
        rows = next(iter(tables), declared)
        if type(rows) is not int or rows < least or not any(rows in one.shape for one in self._tensors.values()):
            raise InputError(
                f"{name}: no tensor has a row for each of its {self.base.vocab_size:,} tokens; put the model's own "
                "tokenizer beside its weights"
            )
        if declared not in (None, rows):
            raise InputError(
                f"{name}: its {CONFIG} has a vocab_size of {quote(declared)}, and its weights {rows}; mend it"
            )
        if (spare := rows - self.base.vocab_size) > _MOST_PADDING:
            stop(
                f"{name} has {plural(spare, 'row')} with no token, too many for padding, and they may be lost; put the "
                "model's own tokenizer beside its weights"
            )
        return rows

    def _find_axes(self) -> dict[str, int]:
        """A tensor with an unknown name counts only if nothing else in the model has the vocabulary's size."""
        shapes = {name: tensor.shape for name, tensor in self._tensors.items() if self._rows in tensor.shape}
        others = set(filter(_NOT_BY_TOKEN.fullmatch, shapes))
        is_unique = not others and self._rows not in other_sizes(self._config)
        axes = {}
        for name in (name for name in shapes if name not in others):
            if _BY_TOKEN.fullmatch(name) or (is_unique and shapes[name].count(self._rows) == 1):
                axes[name] = shapes[name].index(self._rows)
            else:
                stop(
                    f"{self._checkpoint.name}: {self._rows:,} is the size of the vocabulary and of something else, so "
                    f"there is no telling whether ids index {name}, which would stay as it is; adapt this model by "
                    "hand, with the id map"
                )
        for name in (name for name in axes if self._tensors[name].dtype not in FLOATS):
            raise quantized(self._checkpoint.name, f"{name} holds {self._tensors[name].dtype}")
        return axes

    def _note_id(self, id_: int) -> int:
        if id_ < self._rows:
            self._named.add(id_)
        return id_

    def _token_rows(
        self, pipeline: Pipeline, new_to_old: Mapping[int, list[int]], old_to_new: Mapping[int, int]
    ) -> list[Row]:
        old_ids, encoder = {new: old for old, new in old_to_new.items()}, EncoderPlan(self.base).new_encoder()
        sources: list[Row] = []
        for id_ in range(pipeline.vocab_size):
            if (old := old_ids.get(id_, id_)) < self._known and self.base.tokens.get(old) == pipeline.tokens.get(id_):
                sources.append(old)
            elif id_ in pipeline.added:  # It is text, and not in the model's spelling.
                sources.append(self._blend(encoder.encode_text(pipeline.added[id_].content.encode())[0]))
            else:
                sources.append(self._blend(new_to_old.get(id_, [])))
        return sources

    def _blend(self, pieces: list[int]) -> dict[int, float]:
        """Return the shares of the pieces that spelled a new token. Each counts by the bytes of its text.

        Together they come to less than one, which draws the row towards the average. Otherwise each of thousands of
        new tokens would take as much probability as its pieces do. Both rules lowered bits per byte on held-out text.
        """
        pieces = [piece for piece in pieces if piece < self._known]
        sizes = {
            piece: max(len(text), 1) * pieces.count(piece) for piece, text in self.base.token_bytes(pieces).items()
        }
        return {piece: size / sum(sizes.values()) / len(pieces) ** _SHRINKING for piece, size in sizes.items()}

    def _set_roles(self, configs: dict[str, Json], pipeline: Pipeline, moved: Mapping[int, int]) -> None:
        """Write a role that has gone to another token, and one that has moved where its id was left to the class."""
        model, generation = configs[CONFIG], configs.get(GENERATION_CONFIG, {})
        for role in ("bos", "eos", "pad"):
            key, old, new = f"{role}_token_id", self.base.role_id(role), pipeline.role_id(role)
            # As the model's own padding, EOS would get no gradient.
            if new in (None, old) or (role == "pad" and (self._pinned or new == pipeline.role_id("eos"))):
                continue
            if old is not None and moved.get(old) == new:
                text_section(model).setdefault(key, new)
                continue
            stops = generation.get(key) if role == "eos" else None  # The model still ends its text with the old ones.
            stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
            generation[key] = [new, *(id_ for id_ in stops if id_ != new)] if stops else new
            text_section(model)[key] = new
            if key in model:
                model[key] = new

    def _new_index(self, index: Json, shards: Sequence[Rewritten], rows: int) -> Json:
        metadata = index.get("metadata", {}) | {"total_size": sum(shard.size for shard in shards)}
        if type(metadata.get("total_parameters")) is int:
            in_a_row = sum(math.prod(self._tensors[name].shape) // self._rows for name in self._axes)
            metadata["total_parameters"] += (rows - self._rows) * in_a_row
        return index | {"metadata": metadata}
