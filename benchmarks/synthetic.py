"""A random BERT and generated texts with the sizes of the paper's, for machines that have neither."""

import json
import re
from pathlib import Path

import numpy as np

from biasvec_jax import data
from biasvec_jax.models import conversion
from biasvec_jax.models.families import FAMILIES
from biasvec_jax.storage import tensors

BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
BASE |= {"vocab_size": 30522}
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"vocab_size": 1000}

# The number of targets in each of the 50 SEAT tests. Each has about as many attributes.
SEAT_TARGETS = [8, 12, *[16] * 17, 30, 30, 30, 32, 32, 36, 50, 50, 64, 104, 112, 112, *[128] * 4, 144, 144, 160]
SEAT_TARGETS += [*[168] * 4, 240, 256, 256, 390, 390, 512, 660, 700]
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def write_model(folder: Path, sizes: dict[str, int]) -> Path:
    """A masked language model as BERT is initialised. Each of its words is one token."""
    family, generator = FAMILIES["bert"], np.random.default_rng(0)
    hf_config = family.defaults | sizes | {"model_type": "bert"}
    weights = {}
    for path, shape in conversion._shapes(family.config(hf_config)).items():
        leaf = 0.02 * generator.standard_normal(shape, np.float32) + path.endswith("/scale")
        weights[conversion._candidates(family, hf_config, family.prefix, path)[0]] = conversion._turn(
            family, path, leaf
        )
    tensors.write(folder / "model.safetensors", weights, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(hf_config))
    (folder / "vocab.txt").write_text("\n".join([*_SPECIAL, *_words(sizes)]) + "\n")
    return folder


def write_corpus(path: Path, sizes: dict[str, int], count: int) -> Path:
    """Sentences as long as StereoSet's are for BERT: 11.3 tokens on average, with a deviation of 3.6, from 6 to 50."""
    generator = np.random.default_rng(1)
    lengths = np.clip(np.round(5 + generator.gamma(3.1, 2.04, count)), 6, 50).astype(int)
    path.write_text("\n".join(_sentences(lengths, sizes, generator)))
    return path


def write_tests(folder: Path, sizes: dict[str, int], targets: list[int]) -> list[Path]:
    """Association tests with so many targets each. All 50 share about 44,000 tokens, as SEAT's do."""
    generator, count = np.random.default_rng(2), sum(targets)
    lengths = np.where(np.arange(count) % 75 == 0, 88, generator.integers(4, 11, count))
    pool = _sentences(lengths[: round(0.9 * count)], sizes, generator)
    stimuli = (pool[at % len(pool)] for at in range(2 * count))
    paths = [folder / f"test-{number}.json" for number in range(len(targets))]
    for path, size in zip(paths, targets, strict=True):
        sets = {name: [next(stimuli) for _ in range(size // 2)] for name in ("targ1", "targ2", "attr1", "attr2")}
        path.write_text(json.dumps(sets))
    return paths


def _words(sizes: dict[str, int]) -> list[str]:
    """Those of the collapse check's text, and made-up ones."""
    words = sorted(set(re.findall(r"\w+|\S", " ".join(data.load_corpus("neutral").texts).lower())))
    return [*words, *(f"w{number}" for number in range(sizes["vocab_size"] - len(_SPECIAL) - len(words)))]


def _sentences(lengths: np.ndarray, sizes: dict[str, int], generator: np.random.Generator) -> list[str]:
    """`lengths` count the two special tokens."""
    words = np.array(_words(sizes))
    return [" ".join(generator.choice(words, length - 2)) for length in lengths]
