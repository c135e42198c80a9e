"""Every method of the grid: what it fits, and how that becomes weights and a projection."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Literal, cast

import jax

from biasvec_jax import baselines, files, randomness, vectors, versions
from biasvec_jax.data import Corpus
from biasvec_jax.data.words import WordTuples
from biasvec_jax.errors import BiasVecError
from biasvec_jax.experiments import fits
from biasvec_jax.experiments.fits import Fit
from biasvec_jax.experiments.inputs import Inputs
from biasvec_jax.files import Json
from biasvec_jax.models import Model
from biasvec_jax.results.cells import BASE, Subject, describe
from biasvec_jax.settings import Rule, Selection
from biasvec_jax.tensors import Params, size_of
from biasvec_jax.training.language import PROTOCOL_VERSION, Run
from biasvec_jax.vectors import combining, filters
from biasvec_jax.vectors.storage import Stored, Vector

_WORDS_A_SENTENCE = 30


@dataclasses.dataclass(frozen=True)
class Context:
    """One method at one point of the grid."""

    inputs: Inputs
    model: Model
    method: str
    category: str | None
    seed: int | None

    @property
    def words(self) -> WordTuples:
        return self.inputs.attribute_words[str(self.category)]


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """What a method does to the base model."""

    vector: Params | None = None
    projection: jax.Array | None = None

    def weights(self, model: Model, lam: float | None) -> Params:
        return model.params if self.vector is None else vectors.apply(model.params, self.vector, multiple(lam))


def multiple(lam: float | None) -> float:
    """How much of its vector a method subtracts. One with no λ adds it, which gives the weights that it made."""
    return -1.0 if lam is None else float(lam)


Needs = tuple[list[Fit], Json]  # The fits, and the settings that a variant may have to name.


@dataclasses.dataclass(frozen=True)
class Method:
    needs: Callable[[Context], Needs]
    edit: Callable[[Iterator[Stored], Subject], Edit]  # Takes as many as it has fits.
    categories: Literal["of the corpus", "with group words"] | None
    seeded: bool = True
    has_lambda: bool = False
    projects: bool = False


def _scaled(sides: Sequence[str], direction: Callable[..., Params]) -> Method:
    """A method that trains as the methods in `sides` do, and subtracts λ times `direction(subject, *vectors)`."""

    def needs(context: Context) -> Needs:
        grid, corpus = context.inputs.grid, context.inputs.corpus.only(str(context.category))
        filters.from_selection(grid.selection, context.model.params)
        settings = context.inputs.hashes("corpus") | grid.recipe.decisive()
        settings |= versions.counted_fields(grid.selection, versions.SELECTION_FIELDS) | {"norm": grid.combining.norm}
        runs = {side: _run_on(side, corpus, context) for side in sides}
        return [fits.of_run(run, side, context.category) for side, run in runs.items()], settings

    def edit(stored: Iterator[Stored], subject: Subject) -> Edit:
        fields = {field.name for field in dataclasses.fields(Selection)}
        selection = Selection(**{name: value for name, value in subject.settings.items() if name in fields})
        tree = direction(subject, *(vector.tree for vector in itertools.islice(stored, len(sides))))
        tree = vectors.select(tree, filters.from_selection(selection, tree))
        name = describe(subject.method, subject.category, subject.seed)
        return Edit(combining.with_norm(tree, subject.settings["norm"], name))

    return Method(needs, edit, "of the corpus", has_lambda=True)


def _random(subject: Subject, vector: Params) -> Params:
    """Each category has a direction of its own, or their combination would be no control."""
    return vectors.random_like(vector, int(randomness.fold(subject.seed or 0, str(subject.category))))


def _run_on(side: str, corpus: Corpus, context: Context) -> Run:
    recipe, seed = context.inputs.grid.recipe, context.seed or 0
    if side == "bias_vector":
        return Run(context.model, corpus, recipe, seed)
    if (twins := getattr(corpus, side)) is None:
        raise BiasVecError(f"{context.method} needs each sentence's twin, and {corpus.name} has no `{side}` column.")
    return Run(context.model, Corpus(f"{corpus.name} ({side})", twins), recipe, seed, paired_with=corpus.texts)


@functools.lru_cache(maxsize=64)  # Each model of a grid asks for the same ones.
def edited_corpus(inputs: Inputs, method: str, category: str, seed: int) -> Corpus:
    """The text that `cda`, `rewrite` or `remove` trains on."""
    corpus, words = inputs.fit_corpus, inputs.attribute_words[category]
    if method == "rewrite":
        return baselines.rewrite(corpus, words, inputs.neutral_forms)
    return baselines.cda(corpus, words, seed) if method == "cda" else baselines.remove(corpus, words)


def _train_baseline(context: Context) -> Needs:
    inputs, model, seed = context.inputs, context.model, context.seed or 0
    recipe, corpus, used = inputs.grid.fitting.recipe, inputs.fit_corpus, ["fit_corpus"]
    if context.category:
        corpus = edited_corpus(inputs, context.method, context.category, seed if context.method == "cda" else 0)
        used += ["attribute_words", "neutral_forms"] if context.method == "rewrite" else ["attribute_words"]
    run = Run(model, corpus, recipe, seed, model.family.raised_dropout if context.method == "dropout" else None)
    settings = inputs.hashes(*used) | {f"fit_{name}": value for name, value in recipe.decisive().items()}
    return [fits.of_run(run, context.method, context.category)], settings


def _computed(
    context: Context, settings: Json, kind: type[Stored], make: Callable[[Model], Stored], size: int, sentences: int = 0
) -> Needs:
    """A fit that needs no training."""
    place = (context.method, context.category, context.seed)
    key = files.digest([PROTOCOL_VERSION, context.model.identity, place, settings])
    return [Fit(key, *place, kind, lambda model, _: make(model), size, sentences * _WORDS_A_SENTENCE)], settings


def _fit_inlp(context: Context) -> Needs:
    corpus, options, seed = context.inputs.fit_corpus, context.inputs.grid.fitting, context.seed or 0
    classes = baselines.projections.inlp_classes(corpus, context.words, options.fit_class_size, seed)

    def make(model: Model) -> Stored:
        return baselines.inlp(model, corpus, context.words, seed, options.fit_rounds, options.fit_class_size)

    # Fits on whole sentences have no `inlp_sentences`, so they keep keys and a variant of their own.
    settings = {"fit_class_size": options.fit_class_size, "fit_rounds": options.fit_rounds, "inlp_sentences": "cut"}
    return _projection(context, settings, make, classes)


def _fit_sentence_debias(context: Context) -> Needs:
    corpus, limit = context.inputs.fit_corpus, context.inputs.grid.fitting.fit_tuples
    tuples = baselines.projections.counterfactual_tuples(corpus, context.words, limit)
    make = functools.partial(baselines.sentence_debias, corpus=corpus, words=context.words, max_tuples=limit)
    return _projection(context, {"fit_tuples": limit}, make, tuples)


def _projection(context: Context, settings: Json, make: Callable[[Model], Stored], texts: Sequence[Sized]) -> Needs:
    settings = context.inputs.hashes("fit_corpus", "attribute_words") | settings
    size = 4 * context.model.config.hidden_size**2
    return _computed(context, settings, baselines.Projection, make, size, sum(map(len, texts)))


def _project_embeddings(context: Context) -> Needs:
    inputs, selective = context.inputs, context.method == "project_words"

    def make(model: Model) -> Vector:
        params = baselines.project_embeddings(model, context.words, inputs.neutral_words if selective else None)
        return Vector(vectors.diff(params, model.params), model.name, model.fingerprint, {"trained_on": []})

    settings = inputs.hashes("attribute_words", *(["neutral_words"] if selective else []))
    return _computed(context, settings, Vector, make, size_of(context.model.params["encoder"]["embeddings"]["word"]))


def _add(stored: Iterator[Stored], _: Subject) -> Edit:
    return Edit(vector=next(stored).tree)


def _project(stored: Iterator[Stored], _: Subject) -> Edit:
    return Edit(projection=next(stored).tree["matrix"])


METHODS: Mapping[str, Method] = {
    BASE: Method(lambda _: ([], {}), lambda *_: Edit(), None, seeded=False),
    "bias_vector": _scaled(["bias_vector"], lambda _, vector: vector),
    "anti": _scaled(["anti"], lambda _, vector: vector),
    "unrelated": _scaled(["unrelated"], lambda _, vector: vector),
    "random": _scaled(["bias_vector"], _random),
    "contrast": _scaled(["bias_vector", "anti"], lambda _, one, other: vectors.diff(one, other, vectors.EVERYTHING)),
    "cda": Method(_train_baseline, _add, "with group words"),
    "rewrite": Method(_train_baseline, _add, "with group words"),
    "remove": Method(_train_baseline, _add, "with group words"),
    "dropout": Method(_train_baseline, _add, None),
    "continued": Method(_train_baseline, _add, None),
    "inlp": Method(_fit_inlp, _project, "with group words", projects=True),
    "sentence_debias": Method(_fit_sentence_debias, _project, "with group words", seeded=False, projects=True),
    "project_all": Method(_project_embeddings, _add, "with group words", seeded=False),
    "project_words": Method(_project_embeddings, _add, "with group words", seeded=False),
}


def method_of(subject: Subject) -> Method:
    return METHODS[subject.method.partition(":")[0]]


def require_subtractable(vector: Vector, lambdas: Sequence[float | None]) -> None:
    """Refuses to take a baseline's own change backwards, which would be scored under the baseline's name."""
    name = vector.provenance.get("method", "")
    if name in METHODS and not METHODS[name].has_lambda and any(lam is not None and lam > 0 for lam in lambdas):
        raise BiasVecError(
            f"This vector is the change that {name} made, which a grid adds and does not subtract. Use it with a λ of "
            f"-1, or export it with `biasvec apply --workdir=WORKDIR --method={name}`."
        )


def combined(parts: Sequence[Subject], rule: Rule, over: Literal["seeds", "categories"], density: float) -> Subject:
    """The subject whose vector `rule` makes of those of `parts`, which differ in their seed or their category."""
    first, categories = parts[0], [str(part.category) for part in parts]
    settings: Json = {f"combined_{over}": [part.seed for part in parts] if over == "seeds" else categories}
    return dataclasses.replace(
        first,
        method=f"{first.method}:{rule}_over_{over}",
        category="+".join(dict.fromkeys(categories)),
        seed=None if over == "seeds" else first.seed,
        settings=first.settings | settings | ({"density": density} if rule in ("ties", "dare") else {}),
        fits=tuple(key for part in parts for key in part.fits),
    )


def edit_of(subject: Subject, stored: Iterator[Stored]) -> Edit:
    """What a subject does to the base. `stored` yields its fits in order, so that few need be loaded at once."""
    method, (rule, _, over) = method_of(subject), subject.method.partition(":")[2].partition("_over_")
    if not rule:
        return method.edit(stored, subject)
    field = "seed" if over == "seeds" else "category"
    parts = [dataclasses.replace(subject, **{field: value}) for value in subject.settings[f"combined_{over}"]]
    trees = [cast(Params, method.edit(stored, part).vector) for part in parts]
    return Edit(combining.by_rule(cast(Rule, rule), trees, subject.settings.get("density", 1.0), subject.seed or 0))
