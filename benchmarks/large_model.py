"""Estimates each device's memory for a model of Llama-3-8B's shape, from the compiled programs and with no weights.

    python benchmarks/large_model.py

The programs are compiled for CPU devices with an accelerator's batch sizes, as `--dry_run` does it.
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from biasvec_jax import tensors, training, tuning
from biasvec_jax.data.packing import Sequences
from biasvec_jax.deferred import Unread
from biasvec_jax.experiments import memory
from biasvec_jax.inference import Forward
from biasvec_jax.models import Model, conversion
from biasvec_jax.models.model import _read_config
from biasvec_jax.settings import Execution, Recipe
from biasvec_jax.training import token_keys
from biasvec_jax.training.problem import Problem

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
}


def model_without_weights() -> Model:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(LLAMA_3_8B))
        family, hf_config, config = _read_config(Path(folder) / "config.json", "8B")
    leaves = {path: Unread.zeros(shape).astype("bfloat16") for path, shape in conversion._shapes(config).items()}
    layout = conversion.Layout(family, {}, {})
    return Model("8B", "8B", config, tensors.unflatten(leaves), {}, Path(), hf_config, {}, layout)


def problem(model: Model, recipe: Recipe) -> Problem:
    """Sentences of 5 to 20 tokens, as StereoSet's are."""
    generator = np.random.default_rng(0)
    texts = [generator.integers(1000, size=length).tolist() for length in generator.integers(5, 21, size=2000)]
    forward, sentences = Forward(model.config, recipe.precision), token_keys.identify(Sequences.of(texts))
    return Problem(model, forward, training.LanguageModelling(), sentences, recipe, seed=0)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    model, recipe = model_without_weights(), Recipe()
    print(f"{tensors.float32_size_of(model.params) / 4e9:.2f} billion weights, held in bfloat16")
    # Eight devices that do not share weights each hold what one would, if each has as many sentences.
    low_rank = dataclasses.replace(recipe, lora_rank=16, batch_size=8 * recipe.batch_size)
    work = {
        "full": ("Full training, batch 128, --fsdp=8", 8, lambda: memory.of_training(problem(model, recipe))),
        "dense": ("Scoring a dense vector, --fsdp=8", 8, lambda: memory.of_scoring(model, None)),
        "lora": ("Rank 16, batch 128, --remat, one device", 1, lambda: memory.of_training(problem(model, low_rank))),
        "scoring": ("Scoring a vector of rank 16, one device", 1, lambda: memory.of_scoring(model, 16)),
    }
    for title, fsdp, estimate in (work[name] for name in sys.argv[1:] or work):
        with tuning.using(Execution(tuned_for="accelerator", fsdp=fsdp, remat=True)):
            print(f"{title}: {estimate() / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
