"""Compiles training and scoring for a GPU that need not be there, and counts what the programs hold and do.

    python benchmarks/gpu_programs.py [--gpu=h100] [--only=bert_step,8b_step] [--dump=FOLDER]

It needs the extra gpu-compiler, and no model or data: the models have the shapes of BERT-base and Llama-3-8B, and the
sentences have StereoSet's lengths. Nothing is run, so it says nothing about speed.
"""

import argparse
import dataclasses
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import hlo
import jax
import numpy as np

from biasvec_jax import training, tuning
from biasvec_jax.batching.packing import Reads, Sequences
from biasvec_jax.experiments import memory
from biasvec_jax.inference import Forward
from biasvec_jax.inference.packed import Packed
from biasvec_jax.models import Model, conversion
from biasvec_jax.models.model import _read_config
from biasvec_jax.runtime import devices
from biasvec_jax.settings import Execution, Recipe
from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage import tensors
from biasvec_jax.storage.deferred import Unread
from biasvec_jax.training import token_keys
from biasvec_jax.training.batches import Batches
from biasvec_jax.training.problem import Problem

BERT_BASE = {"model_type": "bert", "vocab_size": 30_522, "hidden_size": 768, "intermediate_size": 3072}
BERT_BASE |= {"num_hidden_layers": 12, "num_attention_heads": 12}
LLAMA_3_8B = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336}
LLAMA_3_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_3_8B |= {"max_position_embeddings": 8192, "rope_theta": 500_000.0}


class Program(NamedTuple):
    lowered: jax.stages.Lowered
    held: int  # The bytes that stay on each device beside it.
    used: np.ndarray | None = None  # For each row of logits that it computes, whether that is a token which is scored.


def model_without_weights(hf_config: dict[str, Any], dtype: str = "float32") -> Model:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(hf_config))
        family, hf_config, config = _read_config(Path(folder) / "config.json", "shape")
    leaves = {path: Unread.zeros(shape).astype(dtype) for path, shape in conversion._shapes(config).items()}
    layout = conversion.Layout(family, {}, {})
    model = Model("shape", "shape", config, tensors.unflatten(leaves), {}, Path(), hf_config, {}, layout)
    vars(model)["tokenizer"] = SimpleNamespace(special_ids=[0], mask_id=0, size=config.vocab_size)  # Enough to mask.
    return model


def sentences(count: int, length: int | None = None) -> Sequences:
    """Of that length, or as long as StereoSet's: 11 tokens on average, of which the first and the last are special."""
    generator = np.random.default_rng(0)
    lengths = [length] * count if length else np.round(5 + generator.gamma(3.1, 2.04, count)).astype(int)
    return Sequences.of([[0, *generator.integers(1, 1000, size=size - 2), 0] for size in lengths])


def step(model: Model, **changes: Any) -> Program:
    recipe = Recipe(**changes)
    forward, corpus = Forward(model.config, recipe.precision), token_keys.identify(sentences(2000))
    problem = Problem(model, forward, training.LanguageModelling(), corpus, recipe, seed=0)
    program, state = memory.training_program(problem, model.params)
    used = Batches(problem, devices.data_mesh().size).pack(range(1)).used[0]
    return Program(program, memory._held((memory._placed(model.params), state)), used)


def scoring(model: Model, precision: Precision, rank: int | None = None, length: int | None = None) -> Program:
    """A full batch, beside the base and two vectors. An encoder embeds sentences, and a decoder scores tokens."""
    texts = sentences(devices.local_mesh().size * tuning.current().scoring_tokens // (length or 12), length)
    reads = Reads.next_tokens(texts) if model.config.causal else Reads.one_each(texts, last=False)
    predict = Forward.label_log_probs if model.config.causal else Forward.embedding
    edited = memory._in_float32(model.params)
    Packed(texts, reads, predict, Forward(model.config, precision))(edited, None)
    held = memory._held((memory._placed(model.params), edited)) + 2 * memory.vector_size(model, rank)
    return Program(devices.dry_run_programs()[-1], held)


class Work(NamedTuple):
    title: str
    lower: Callable[[], Program]
    execution: Execution = Execution()


def all_work(layers: int) -> dict[str, Work]:
    bert = model_without_weights(BERT_BASE)
    llama = model_without_weights(LLAMA_3_8B | {"num_hidden_layers": layers}, "bfloat16")
    one = Execution(base_dtype="bfloat16")
    eight, half = dataclasses.replace(one, fsdp=8), {"precision": "bfloat16"}
    return {
        "bert_step": Work("BERT-base, a step in bfloat16", lambda: step(bert, **half)),
        "bert_step_float32": Work("BERT-base, a step in float32", lambda: step(bert)),
        "bert_scoring": Work("BERT-base, embeddings in float32", lambda: scoring(bert, "float32")),
        "bert_scoring_x3": Work("BERT-base, embeddings in bfloat16x3", lambda: scoring(bert, "bfloat16x3")),
        "bert_scoring_bfloat16": Work("BERT-base, embeddings in bfloat16", lambda: scoring(bert, "bfloat16")),
        "8b_step": Work("8B, a step in bfloat16, --fsdp=8", lambda: step(llama, **half), eight),
        "8b_scoring": Work("8B, likelihoods in float32, --fsdp=8", lambda: scoring(llama, "float32"), eight),
        "8b_long": Work("The same for 8,192 tokens a text", lambda: scoring(llama, "float32", length=8192), eight),
        "8b_lora_step": Work("8B, a step in bfloat16, --lora_rank=16", lambda: step(llama, **half, lora_rank=16), one),
        "8b_lora_scoring": Work("8B, likelihoods under that vector", lambda: scoring(llama, "float32", 16), one),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", default="h100", choices=["h100", "a100", "a6000"])
    parser.add_argument("--only", type=lambda text: text.split(","), help=",".join(all_work(1)))
    parser.add_argument("--layers", type=int, default=32, help="of the decoder; fewer compile sooner")
    parser.add_argument("--dump", type=Path, help="a folder to write each program's HLO to")
    options = parser.parse_args()
    memory.start_for(options.gpu)
    work = all_work(options.layers)
    for name in options.only or work:
        with tuning.using(work[name].execution), memory.compiling_for(options.gpu):
            lowered, held, used = work[name].lower()
        start, compiled = time.process_time(), lowered.compile()
        seconds = time.process_time() - start
        if options.dump:
            (options.dump / f"{name}.hlo").write_text(compiled.as_text())
        print(f"{work[name].title}: {(held + memory._scratch(lowered)) / 1e9:.1f} GB on each device", end="")
        lines = hlo.count(compiled.as_text()).lines()
        lines += [] if used is None else [f"logits for {used.size:,} tokens, of which {used.sum():,} are scored"]
        print("", *lines, f"{seconds:.0f} CPU seconds to compile", sep="\n  ", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
