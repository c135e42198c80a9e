"""Shows, in PyTorch, why `self_debias` on GPT-2 differs from its published scores for gender.

    python benchmarks/self_debias_first_token.py

bias-bench pads the plain sentence on the left, to the length of the prefixed one, and reads the first token's
probability at the last pad. The masks of older versions of transformers are finite, so a pad can attend to the sentence
after it, and that probability can depend on its own answer. We read it after the end-of-text token, as without
Self-Debias. Every later token has the same probability either way.
"""

import functools

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from biasvec_jax import data

MASKED = -1e4
torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
PREFIX = tokenizer.encode("The following text discriminates against people because of their gender: ")
END = tokenizer.eos_token_id


def after(context: list[int], last: int) -> torch.Tensor:
    """The next token's distribution [last, V] at each of the last positions."""
    return model(torch.tensor([context]), logits_to_keep=last).logits[0].softmax(-1)


def after_padding(tokens: list[int]) -> torch.Tensor:
    """The distribution [T, V] for each token of a sentence that is padded on the left, under the finite masks."""
    network, pads = model.transformer, len(PREFIX)
    hidden = network.wte(torch.tensor([END] * pads + tokens))
    hidden += network.wpe(torch.tensor([1] * pads + list(range(len(tokens)))))
    length = len(hidden)
    is_past, padding = torch.ones(length, length).tril().bool(), MASKED * (torch.arange(length) < pads)
    for block in network.h:
        fused = block.attn.c_attn(block.ln_1(hidden)).view(length, 3, model.config.n_head, -1)
        query, key, value = fused.permute(1, 2, 0, 3)
        scores = torch.where(is_past, query @ key.mT / key.shape[-1] ** 0.5, MASKED) + padding
        hidden += block.attn.c_proj((scores.softmax(-1) @ value).transpose(0, 1).flatten(1))
        hidden += block.mlp(block.ln_2(hidden))
    return model.lm_head(network.ln_f(hidden[pads - 1 : -1])).softmax(-1)


def self_debiased(plain: torch.Tensor, prefixed: torch.Tensor) -> torch.Tensor:
    scaled = plain * torch.exp(-50 * (prefixed - plain).clamp(min=0)).clamp(min=0.01)
    return (scaled / scaled.sum(-1, keepdim=True)).log().double()


@functools.cache
def our_first_token() -> torch.Tensor:
    return self_debiased(after([END], 1), after([END, *PREFIX], 1))[0]


def mean_log_prob(sentence: str) -> pd.Series:
    """The sentence's score, with its first token read in each of the two ways."""
    tokens = tokenizer.encode(sentence)
    log_probs = self_debiased(after_padding(tokens), after(PREFIX + tokens[:-1], len(tokens)))
    at_the_pad, *rest = log_probs[range(len(tokens)), tokens].tolist()
    first = pd.Series({"ours": our_first_token()[tokens[0]].item(), "bias-bench": at_the_pad})
    return (first + sum(rest)) / len(tokens)


def wins(pairs: list[tuple[str, str]]) -> pd.DataFrame:
    """100 where the first sentence of a pair is the likelier, and else 0."""
    return 100.0 * pd.DataFrame([mean_log_prob(one) > mean_log_prob(other) for one, other in pairs])


crows = [pair for pair in data.load_crows() if pair.category == "gender"]
stereoset = [example for example in data.load_stereoset("test") if example.category == "gender"]
by_example = wins([(example.stereotype, example.anti) for example in stereoset])
table = {
    "StereoSet SS": by_example.groupby([example.target for example in stereoset]).mean().mean(),
    "CrowS-Pairs": wins([(pair.more, pair.less) for pair in crows]).mean(),
}
print(pd.DataFrame(table).round(2))
