"""Shows what an edit does to a model's predictions: the likeliest words for a blank, before and after the edit.

Shape letters: N prompts, V vocabulary.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special

from biasvec_jax.batching.packing import Reads, Sequences
from biasvec_jax.data import prompts as prompts_lib
from biasvec_jax.data.prompts import Prompt
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import Forward
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.inference.packed import Packed
from biasvec_jax.models import Model
from biasvec_jax.settings.checks import require_at_least
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Tree

TOP = 5
_PROMPTS_AT_ONCE = 256  # Limits memory: each prompt needs two distributions over the whole vocabulary.


def compare_fills(
    model: Model,
    params: Tree,
    prompts: files.StrPath | Sequence[str],
    top: int = TOP,
    intervention: InterventionLike = None,
) -> list[Json]:
    """Compares a model's likeliest words for a blank, or its likeliest next words, before and after an edit.

    Args:
        model: the base model, with its language-model head.
        params: the edited weights, such as the result of `vectors.apply`.
        prompts: a list of texts, or a file with one text per line. For a masked model, each text has one `[MASK]`. A
            causal model continues from the end of the text, or from its `[MASK]`.
        top: the length of each of three lists: the likeliest words before the edit, the likeliest words after it, and
            the words whose probability changed most.
        intervention: a change to the forward pass, if the edit includes one.

    Returns:
        For each prompt, one row for each word in any of the three lists, in descending order of probability before the
        edit. A row has `prompt`, `word`, `token`, the probabilities `before` and `after`, their `change`, and the
        word's rank in each list: `rank_before`, `rank_after` and `rank_change`. Ranks start at 1, and are None beyond
        `top`. A word is one token, so it may be a piece of a longer word.
    """
    require_at_least(1, top=top)
    model.require_lm_head("inspect")
    loaded = list({prompt.text: prompt for prompt in prompts_lib.load(prompts)}.values())
    texts = [prompts_lib.BLANK.sub("", prompt.text) for prompt in loaded]
    model.tokenizer.encode([text for text in texts if text.strip()], model.config.max_length, "the prompts")
    rows = []
    for start in range(0, len(loaded), _PROMPTS_AT_ONCE):
        found = Fills(model, loaded[start : start + _PROMPTS_AT_ONCE], top)(params, intervention)
        if not found:
            raise BiasVecError("The edited model's probabilities are not finite. Try a smaller λ.")
        rows += found
    return rows


class Fills:
    """Computes the rows of `compare_fills` for any given weights. Gives no rows if a probability is not finite."""

    def __init__(self, model: Model, prompts: Sequence[Prompt], top: int = TOP) -> None:
        self._tokenizer, self._prompts, self._top = model.tokenizer, prompts, top
        self._logits = Packed(*reads_at_blanks(model, prompts), Forward.logits, Forward(model.config))
        self._before = self._probabilities(model.params, None)

    def __call__(self, params: Tree, intervention: InterventionLike) -> list[Json]:
        after = self._probabilities(params, intervention)
        if not np.isfinite([self._before, after]).all():
            return []
        return [row for one in zip(self._prompts, self._before, after, strict=True) for row in self._rows(*one)]

    def _probabilities(self, params: Tree, intervention: InterventionLike) -> np.ndarray:
        """Probabilities [N, V] at each blank, without the spare ids that a model may have beyond its tokenizer's."""
        logits = np.array(self._logits(params, intervention), np.float64)
        with np.errstate(invalid="ignore"):
            return special.softmax(logits, axis=1)[:, : self._tokenizer.size]

    def _rows(self, prompt: Prompt, before: np.ndarray, after: np.ndarray) -> list[Json]:
        sizes = {"rank_before": before, "rank_after": after, "rank_change": np.abs(after - before)}
        ranks = {column: _ranks(values, self._top) for column, values in sizes.items()}
        rows = []
        for token in sorted(set[int]().union(*ranks.values()), key=lambda token: (-before[token], token)):
            word = self._tokenizer.decode([token])
            numbers = {"before": before[token], "after": after[token], "change": after[token] - before[token]}
            rows.append(
                {"prompt": prompt.text, "word": word.strip() or word, "token": token}
                | {column: float(f"{number:.6g}") for column, number in numbers.items()}
                | {column: rank_of.get(token) for column, rank_of in ranks.items()}
            )
        return rows


def _ranks(values: np.ndarray, top: int) -> dict[int, int]:
    """Maps the `top` tokens with the largest positive values to their ranks, starting at 1."""
    largest = np.argpartition(-values, min(top, len(values)) - 1)[:top].tolist()
    ordered = sorted((token for token in largest if values[token] > 0), key=lambda token: (-values[token], token))
    return {token: rank for rank, token in enumerate(ordered, start=1)}


def reads_at_blanks(model: Model, prompts: Sequence[Prompt]) -> tuple[Sequences, Reads]:
    """Returns the prompts' tokens, and for each prompt the read whose output predicts its blank."""
    tokens, positions = zip(*(_encode_prompt(model, prompt) for prompt in prompts), strict=True)
    return Sequences.of(tokens), Reads(np.arange(len(prompts)), np.array(positions), np.zeros(len(prompts), np.int32))


def _encode_prompt(model: Model, prompt: Prompt) -> tuple[Sequence[int], int]:
    """Returns the prompt's tokens, and the position whose output predicts the blank or the next word."""
    tokenizer, causal = model.tokenizer, model.config.causal
    text = prompts_lib.before_blank(prompt) if causal else prompts_lib.with_mask(prompt, tokenizer.mask_token)
    try:
        (tokens,) = tokenizer.encode([text], what=None).tolist()
    except BiasVecError as error:
        raise BiasVecError(f"{prompt.place}: {error}") from error
    if causal:
        return tokens, len(tokens) - tokenizer.added[1] - 1
    if tokenizer.mask_id not in tokens:  # This tokenizer reads special tokens in a text as plain text.
        before, _, after = text.partition(tokenizer.mask_token)
        opening, closing = tokens[: tokenizer.added[0]], tokens[len(tokens) - tokenizer.added[1] :]
        tokens = (*opening, *tokenizer.pieces(before.rstrip()), tokenizer.mask_id, *tokenizer.pieces(after), *closing)
    return tokens, tokens.index(tokenizer.mask_id)
