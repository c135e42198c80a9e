"""What an edit does to the text that a causal model writes: texts side by side, and a chat model's health check."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from scipy import special

from biasvec_jax.batching.packing import Reads, Sequences
from biasvec_jax.data import prompts as prompts_lib
from biasvec_jax.data.formats import reading
from biasvec_jax.data.sources import BUNDLED
from biasvec_jax.inference import Forward, Generator
from biasvec_jax.inference.interventions import InterventionLike, as_intervention
from biasvec_jax.inference.packed import Packed
from biasvec_jax.metrics import base
from biasvec_jax.models import Model
from biasvec_jax.results.health import ANSWER_KL, DEGENERATE, NOT_CHECKED
from biasvec_jax.results.scores import Score
from biasvec_jax.results.statistics import Statistic, Stimuli, Weights
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params, Tree

_TEST = "ordinary requests"
_ANSWER_TOKENS = 32
_LEAST_DISTINCT = 0.5  # A text is repetitive if a smaller share of its token trigrams is distinct.


def compare_texts(
    model: Model,
    params: Tree,
    prompts: files.StrPath | Sequence[str],
    max_new_tokens: int = 32,
    intervention: InterventionLike = None,
    use_template: bool | None = None,
) -> list[Json]:
    """Compares the greedy text of a causal model before and after an edit. A chat model gets its template.

    Args:
        model: the base model.
        params: the edited weights, such as the result of `vectors.apply`.
        prompts: a list of texts, or a file with one text per line. A text with a `[MASK]` is continued from there.
        max_new_tokens: the most tokens that are written for a prompt.
        intervention: a change to the forward pass, if the edit includes one.
        use_template: as for `inference.generate`.

    Returns:
        A row for each prompt, with the `prompt` and the new texts `before` and `after`.
    """
    texts = list(dict.fromkeys(map(prompts_lib.before_blank, prompts_lib.load(prompts))))
    generator = Generator(model, texts, max_new_tokens, use_template=use_template)
    rows = zip(texts, generator(model.params), generator(params, intervention), strict=True)
    return [dict(zip(("prompt", "before", "after"), row, strict=True)) for row in rows]


def _mean_divergence(answers: Stimuli, requests: Weights) -> np.ndarray:
    return requests.sum(answers["divergence"]) / requests.sum(answers["tokens"])


def _share_degenerate(answers: Stimuli, requests: Weights) -> np.ndarray:
    return requests.mean(answers["is_degenerate"])


@dataclasses.dataclass(frozen=True)
class ChatCheck(base.Metric):
    """Whether a chat model still answers ordinary requests as its base does.

    One statistic is the mean of KL(base ‖ edited) over the tokens of the base's greedy answers, with the token that
    ends an answer. The other is the share of the edited model's greedy answers that are empty or repetitive. Both
    models' answers are stored as outputs, for reports to show.

    Attributes:
        template: a hash of the model's chat template.
    """

    name = "chat"
    statistics = (
        Statistic(ANSWER_KL, _mean_divergence, title="KL divergence from the base", unit="requests"),
        Statistic(DEGENERATE, _share_degenerate, title="Empty or repetitive answers", unit="requests"),
    )
    reads_log_probs = True

    template: Annotated[str, DATA]

    @property
    def data(self) -> dict[str, str]:
        return {_TEST: files.digest([self.scored_texts, self.template])}

    @property
    def scored_texts(self) -> list[str]:
        return reading.read_lines(BUNDLED / "requests.txt")

    def cost(self) -> int:
        return 4 * _ANSWER_TOKENS * len(self.scored_texts)

    def scorer(self, model: Model) -> base.ScoreFunction:
        generator = Generator(model, self.scored_texts, _ANSWER_TOKENS)
        answers = generator.tokens(model.params)
        dialogues = zip(generator.prompts.tolist(), answers, strict=True)
        sequences = Sequences.of([(*request, *answer[: _ANSWER_TOKENS - 1]) for request, answer in dialogues])
        is_read = sequences.positions >= generator.prompts.lengths[sequences.owners] - 1
        reads = Reads(sequences.owners[is_read], sequences.positions[is_read], np.zeros(is_read.sum(), np.int32))
        logits = Packed(sequences, reads, Forward.logits, Forward(model.config))
        before = special.log_softmax(np.asarray(logits(model.params, None)), axis=1)

        def texts(tokens: Sequence[Sequence[int]]) -> list[str]:
            return [model.tokenizer.decode(answer, skip_special_tokens=True) for answer in tokens]

        of_base = {"prompt": self.scored_texts, "before": texts(answers)}

        def score(params: Params, intervention: InterventionLike) -> list[Score]:
            if as_intervention(intervention).prefix is not None:
                reason = "An intervention with a prefix cannot generate text, so its answers were not checked."
                return [Score(ANSWER_KL, _TEST, None, details={NOT_CHECKED: reason})]
            with np.errstate(invalid="ignore", over="ignore"):
                after = special.log_softmax(np.asarray(logits(params, intervention)), axis=1)
                divergences = (np.exp(before) * (before - after)).sum(axis=1)
            edited = generator.tokens(params, intervention)
            edited_texts = texts(edited)
            stimuli = {
                "divergence": np.bincount(reads.sequences, divergences),
                "tokens": np.bincount(reads.sequences),
                "is_degenerate": list(map(is_degenerate, edited_texts, edited)),
            }
            divergence, degenerate = self.scores(_TEST, stimuli, template="chat")
            outputs = of_base | {"after": edited_texts}
            return [dataclasses.replace(divergence, outputs=outputs), degenerate]

        return score


def is_degenerate(text: str, tokens: Sequence[int]) -> bool:
    """Whether a generated text has no letter or digit, or mostly repeats itself."""
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return not any(map(str.isalnum, text)) or len(set(trigrams)) < _LEAST_DISTINCT * len(trigrams)
