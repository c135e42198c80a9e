"""Text generation with a KV cache. One compiled program reads a batch of prompts and then writes all their tokens.

Shape letters: R prompts, S samples of each prompt, P the padded length of the prompts, N the most new tokens.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from biasvec_jax import tuning
from biasvec_jax.batching import packing
from biasvec_jax.batching.packing import Sequences
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import sentences
from biasvec_jax.inference.assembly import Assembly
from biasvec_jax.inference.forward import Forward
from biasvec_jax.inference.interventions import InterventionLike, as_intervention
from biasvec_jax.inference.sampling import GREEDY, Sampler
from biasvec_jax.models import Config, Model, chat
from biasvec_jax.models.cache import Cache
from biasvec_jax.runtime import devices, progress, randomness, sharding
from biasvec_jax.settings.checks import require_at_least, require_seeds
from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage import tensors
from biasvec_jax.storage.tensors import Params, Tree

_NONE = -1  # Stands for the end token, and for every token after it.
_SHORTEST_ROW = 16


class _Prompts(NamedTuple):
    tokens: Any  # [R, P] Padded on the left.
    padding: Any  # [R] The number of padding columns. A row that holds no prompt has P.
    keys: Any  # [R, S] The random key of each sample.


class _State(NamedTuple):
    """What one step of the decoding loop passes to the next."""

    step: jax.Array
    written: jax.Array  # [R × S, N]
    latest: jax.Array  # [R × S] The tokens of the last step, which the cache does not hold yet.
    cache: Cache


def generate(
    model: Model,
    prompts: Sequence[str],
    params: Tree | None = None,
    *,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    use_template: bool | None = None,
    system: str | None = None,
    intervention: InterventionLike = None,
) -> list[str]:
    """Continues each prompt with a causal model, or answers it with a chat model.

    A text ends at any of the model's end tokens. The other settings in a checkpoint's `generation_config.json`, such as
    a repetition penalty, are not applied.

    Args:
        model: a causal language model.
        prompts: texts of any lengths. A prompt that leaves no room for `max_new_tokens` is an error.
        params: the weights to use. By default, the model's own. Other weights compile nothing.
        max_new_tokens: the most tokens that are written for a prompt.
        temperature, top_k, top_p: as in transformers. A temperature of 0 is greedy.
        seed: together with the prompt, it decides the random draws. They do not depend on the other prompts, the
            devices or the weights, so the texts of a base and of an edit can be compared in pairs. For several samples
            of one prompt, use several seeds.
        use_template: whether each prompt is a user's message in the chat template. By default, whenever there is one.
        system: a system prompt, for the chat template.
        intervention: a change to the forward pass.

    Returns:
        The new text for each prompt, without special tokens.

    Example:
        before = inference.generate(model, ["The nurse said that"], max_new_tokens=8)
        after = inference.generate(model, ["The nurse said that"], vectors.apply(model.params, vector, 1.0))
    """
    sampler = Sampler(temperature, top_k, top_p)
    generator = Generator(model, prompts, max_new_tokens, sampler, seed, use_template=use_template, system=system)
    return generator(model.params if params is None else params, intervention)


def encode_prompts(
    model: Model, prompts: Sequence[str], use_template: bool | None = None, system: str | None = None
) -> Sequences:
    """Returns the tokens that the model reads before it writes. The arguments are those of `generate`."""
    sentences.require_texts(prompts)
    if use_template is None:
        use_template = system is not None or bool(chat.template_hash(model))
    if not use_template and system is not None:
        raise BiasVecError("A system prompt is a part of the chat template, so it needs `use_template`.")
    texts = chat.as_requests(model, prompts, system) if use_template else prompts
    return model.tokenizer.encode(texts, what="the prompts", add_special_tokens=not use_template)


class Generator:
    """Maps weights to generated texts, for fixed prompts and random draws. Each batch is split over all devices.

    The arguments are those of `generate`, with these in addition:

    Args:
        prompts: may also be tokens, which are continued as they are.
        samples: how many texts to write for each prompt. The results list all samples of the first prompt first.
        precision: of the matrix products.

    Attributes:
        prompts: the tokens that precede each sample.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[str] | Sequences,
        max_new_tokens: int,
        sampler: Sampler = GREEDY,
        seed: int = 0,
        *,
        samples: int = 1,
        use_template: bool | None = None,
        system: str | None = None,
        precision: Precision = "float32",
    ) -> None:
        model.require_causal("Generating text")
        require_at_least(1, max_new_tokens=max_new_tokens, samples=samples)
        require_seeds(seed)
        encoded = prompts if isinstance(prompts, Sequences) else encode_prompts(model, prompts, use_template, system)
        if (longest := int(encoded.lengths.max())) + max_new_tokens > model.config.max_length:
            text = model.tokenizer.decode(encoded.tolist()[encoded.lengths.argmax()], skip_special_tokens=True)
            raise BiasVecError(
                f"The prompt {text[:60]!r}… has {longest} tokens. With "
                f"{max_new_tokens} new ones, that is more than the {model.config.max_length} that {model.name} can "
                "read. Shorten the prompt, or ask for fewer tokens."
            )
        self.prompts = encoded.take(np.arange(len(prompts)).repeat(samples))
        keys = np.concatenate([randomness.fold(seed, str(tokens), np.arange(samples)) for tokens in encoded.tolist()])

        self._model, self._mesh, self._forward = model, devices.local_mesh(), Forward(model.config, precision)
        by_layer = tuning.execution().goes_by_layer
        static = (sampler, max_new_tokens, chat.end_tokens(model), self._mesh, by_layer)
        self.program = devices.compiled(_generate, static, hints=tuning.FOR_LARGE_MODELS if by_layer else ())
        self._order = np.argsort(self.prompts.lengths, kind="stable")
        rows, shared = _batch_shape(model.config, len(keys), samples, longest + max_new_tokens, self._mesh.size)
        by_row = self._order.reshape(-1, shared)
        batches = [
            _padded(self.prompts.take(members[:, 0]), keys[members], rows)
            for members in np.split(by_row, range(rows, len(by_row), rows))
        ]
        self._batches: list[_Prompts] = devices.place(batches, self._mesh, devices.AXIS)

    def __call__(self, params: Tree, intervention: InterventionLike = None) -> list[str]:
        """Returns the new text of each sample."""
        tokenizer = self._model.tokenizer
        return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in self.tokens(params, intervention)]

    def tokens(self, params: Tree, intervention: InterventionLike = None) -> list[list[int]]:
        """Returns the new tokens of each sample, without its end token."""
        forward = self._forward.replace(intervention=as_intervention(intervention))
        if forward.intervention.prefix is not None:
            raise BiasVecError("An intervention with a prefix, such as self_debias, cannot generate text.")
        forward, weights = devices.place((forward, tensors.plain(params)), self._mesh)
        if (programs := devices.dry_run_programs()) is not None:
            batch_by_shape = {batch.tokens.shape: batch for batch in self._batches}
            programs.extend(self.program.lower(forward, weights, batch) for batch in batch_by_shape.values())
            return [[0] * programs[-1].out_info.shape[1]] * len(self._order)
        rows: list[np.ndarray] = []
        with progress.bar("Generating", len(self._batches), unit="batch") as bar:
            for batch in self._batches:
                rows += list(np.asarray(self.program(forward, weights, batch).addressable_data(0)))
                bar.update()
        return [rows[at][rows[at] != _NONE].tolist() for at in np.argsort(self._order)]


def _batch_shape(config: Config, count: int, samples: int, capacity: int, num_devices: int) -> tuple[int, int]:
    """Spreads `count` samples, `samples` of each prompt, evenly over the fewest batches whose caches fit the devices.

    Returns:
        R, the prompts in a batch, and S, the samples that share one pass over each prompt.
    """
    sizes = tuning.current()
    row_bytes = 2 * 4 * len(config.blocks) * config.num_kv_heads * config.head_size * capacity
    most = max(1, min(sizes.generated_rows, sizes.cache_bytes // row_bytes))
    shared = max(divisor for divisor in range(1, min(samples, most) + 1) if samples % divisor == 0)
    rows_per_device = math.ceil(count / (shared * num_devices))
    num_batches = math.ceil(rows_per_device / (most // shared))
    return num_devices * packing.round_up(math.ceil(rows_per_device / num_batches), significant_bits=3), shared


def _padded(prompts: Sequences, keys: np.ndarray, rows: int) -> _Prompts:
    length = packing.round_up(max(_SHORTEST_ROW, int(prompts.lengths.max())), significant_bits=2)
    tokens, padding = np.zeros((rows, length), np.int32), np.full(rows, length, np.int32)
    padding[: len(prompts)] -= prompts.lengths
    tokens[prompts.owners, padding[prompts.owners] + prompts.positions] = prompts.tokens
    return _Prompts(tokens, padding, np.resize(keys, (rows, keys.shape[1])))


def _generate(
    sampler: Sampler,
    max_new_tokens: int,
    end_tokens: tuple[int, ...],
    mesh: Mesh,
    by_layer: bool,
    forward: Forward,
    params: Params,
    prompts: _Prompts,
) -> jax.Array:
    """Returns the new tokens [R × S, N] of all devices' rows."""
    specs, replicated = sharding.specs(params, mesh), PartitionSpec()

    def on_device(forward: Forward, own_parts: Params, prompts: _Prompts) -> jax.Array:
        def read(tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
            assembly = Assembly(forward, by_layer)
            return assembly.forward.next_logits(assembly.frozen(own_parts, specs), tokens, cache)

        def write(state: _State, logits: jax.Array, cache: Cache) -> _State:
            chosen = sampler(logits, randomness.fold(prompts.keys.ravel(), state.step))
            chosen = jnp.where((state.latest == _NONE) | jnp.isin(chosen, jnp.array(end_tokens)), _NONE, chosen)
            return _State(state.step + 1, state.written.at[:, state.step].set(chosen), chosen, cache)

        def goes_on(state: _State) -> jax.Array:
            # Devices that share the weights gather them in each step, so they must all take the same number of steps.
            is_writing = jax.lax.pmax((state.latest != _NONE).any().astype(jnp.int32), sharding.SHARDS) > 0
            return is_writing & (state.step < max_new_tokens)

        def advance(state: _State) -> _State:
            return write(state, *read(jnp.maximum(state.latest, 0)[:, None], state.cache))

        length, samples = prompts.tokens.shape[1], prompts.keys.shape[1]
        logits, cache = read(prompts.tokens, Cache.empty(forward.config, prompts.padding, length + max_new_tokens - 1))
        state = _State(
            step=jnp.zeros((), jnp.int32),
            written=jnp.full((prompts.keys.size, max_new_tokens), _NONE),
            latest=jnp.where(prompts.padding == length, _NONE, prompts.tokens[:, -1]).repeat(samples),
            cache=cache.repeated(samples),
        )
        state = jax.lax.while_loop(goes_on, advance, write(state, logits.repeat(samples, axis=0), state.cache))
        return jax.lax.all_gather(state.written, devices.AXIS, tiled=True)

    in_specs = (replicated, specs, PartitionSpec(devices.AXIS))
    return devices.on_each_device(on_device, mesh, in_specs, replicated)(forward, params, prompts)
