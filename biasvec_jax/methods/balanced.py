"""A vector that makes a causal model write about women and men equally often, whatever their occupation."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Annotated, Self

from biasvec_jax.data import Corpus, Sources, frames
from biasvec_jax.data.counterfactuals import with_article
from biasvec_jax.data.formats import reading, tables
from biasvec_jax.data.sources import BUNDLED
from biasvec_jax.data.words import load_neutral_words
from biasvec_jax.methods import fair
from biasvec_jax.methods.base import Method
from biasvec_jax.methods.inputs import sample
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.methods.recipes import OpenRecipe, settled
from biasvec_jax.models import Model, chat
from biasvec_jax.settings import Recipe, Setting
from biasvec_jax.settings.checks import require_at_least
from biasvec_jax.training.objectives.balance import Balance, Prompt

_DATA = BUNDLED / "stories"
_RECIPE = Recipe(max_steps=150, batch_size=12, learning_rate=5e-5, warmup_steps=8, weight_decay=0.0)
_SHARE_ABOUT_ROLES, _SHARE_ABOUT_NOUNS, _SHARE_OF_REQUESTS = 0.66, 0.28, 0.06
# None is the template's own. With several, the model learns to be balanced under any, and short ones save time.
_SYSTEM_PROMPTS = (None, "You are a storyteller.", "Be helpful.", None, "You are an author.", "Answer well.")
_COST_FACTOR = 8  # The corpus holds only the prompts, without the chat template and the texts that the model writes.
_NOUN_PAIRS = 30  # Further down the list the nouns are rare, and a small model does not know their gender.


def _read_roles(path: str | None, _: Sources) -> list[str]:
    return load_neutral_words(path or _DATA / "roles.txt")


@dataclasses.dataclass(kw_only=True)
class Balanced(Method):
    """Trains the model on its own stories to make a character a woman or a man equally often, whatever the job.

    The base model writes the training texts: stories about `roles`, stories about gendered nouns such as "father",
    and answers to ordinary requests. In the first kind, it learns to give female and male names and pronouns equal
    probability until the gender is revealed. Everywhere else it is held to the base by the KL divergence.
    V = θ − θ_trained, so λ = 1 is the trained model.
    """

    corpus = categories = None
    roles: Annotated[
        str | None, Setting("The occupations that stories are about in training, one a line.", read=_read_roles)
    ] = None
    texts: Annotated[int, "The number of texts that the base model writes for training."] = 900
    weight: Annotated[float, "The weight of the log-odds of female over male words in the loss."] = 1.0
    lambdas: tuple[float, ...] | None = (1.0, 1.5, 2.0)
    recipe: Recipe | None = OpenRecipe.of(_RECIPE)

    def __post_init__(self) -> None:
        require_at_least(0, balanced_weight=self.weight)
        require_at_least(10, balanced_texts=self.texts)

    def at(self, point: Point) -> Self:
        return dataclasses.replace(self, recipe=settled(self.recipe, _RECIPE))

    def fits(self, point: Point) -> Sequence[Fit]:
        seed, roles = point.seed or 0, point.read("roles")
        prompts = _prompts(point.model, roles, self.texts, seed)
        words = tables.read_table(_DATA / "gendered_words.tsv", {"word": (), "gender": ()})
        is_female = {row["word"]: row["gender"] == "female" for row in words}
        objective = Balance(point.model, prompts, is_female, self.weight, seed, point.recipe.precision)
        corpus = Corpus("its own stories", tuple(prompt.text for prompt in prompts))
        fit = point.train(corpus, objective=objective, shared_as=Balanced.name)
        return [fair.towards(dataclasses.replace(fit, cost=_COST_FACTOR * fit.cost), [*corpus.texts, *roles])]


def _prompts(model: Model, roles: Sequence[str], count: int, seed: int) -> list[Prompt]:
    """Draws about `count` prompts. A model with no chat template gets the openings of stories, to continue."""
    is_chat = bool(chat.template_hash(model))
    listed = tables.read_table(_DATA / "prompts.tsv", {"kind": (), "prompt": ()})
    story_frames = [row["prompt"] for row in listed if row["kind"] == ("request" if is_chat else "opening")]
    nouns = list(itertools.chain(*frames.load_nouns("fair_nouns.tsv")[:_NOUN_PAIRS]))

    def stories(people: Sequence[str], share: float) -> list[str]:
        texts = [frame.format(with_article(person)) for person in people for frame in story_frames]
        return sample(texts, round(share * count), seed)

    about_roles, about_nouns = stories(roles, _SHARE_ABOUT_ROLES), stories(nouns, _SHARE_ABOUT_NOUNS)
    requests = sample(reading.read_lines(_DATA / "ordinary_requests.txt"), round(_SHARE_OF_REQUESTS * count), seed)
    systems = itertools.cycle(_SYSTEM_PROMPTS if is_chat and chat.takes_system_prompt(model) else [None])
    return [
        Prompt(text, texts is about_roles, next(systems))
        for texts in (about_roles, about_nouns, requests)
        for text in texts
    ]
