"""A user's file of methods and metrics. The tests copy it into a working directory as `mine.py`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from biasvec_jax import inference, methods, metrics, vectors

TEXTS = ("He left.", "She left.", "A map.", "Owls hunt mainly at night.", "The man left.", "The woman left home.")


@dataclasses.dataclass
class Scaled(methods.BiasVector):
    factor: float = 2.0

    def edit(self, fitted):
        return methods.Edit(vectors.scale(fitted[0], self.factor))


class Squared(methods.BiasVector):
    def weights(self, base, vector, lam):
        return vectors.apply(base, vector, lam**2)


@dataclasses.dataclass(frozen=True)
class Descent(methods.Method):
    rate: float = 0.1

    def fits(self, point):
        return [point.train(optimizer=optax.sgd(self.rate))]


class TwoRates(methods.Method):
    """The difference of two runs, whose optimisers are built from the grid's rate."""

    def fits(self, point):
        rate = 100 * point.recipe.learning_rate
        return [point.train(optimizer=optax.sgd(factor * rate)) for factor in (1, 2)]

    def edit(self, fitted):
        return methods.Edit(vectors.diff(*fitted))


class OwnTexts(methods.FixedMethod):
    def fits(self, point):
        return [point.train(TEXTS[:6])]


class Careless(methods.BiasVector):
    """Assigns to what it is given."""

    def edit(self, fitted):
        encoder = fitted[0]["encoder"]
        encoder["embeddings"] = jax.tree.map(jnp.zeros_like, encoder["embeddings"])
        return methods.Edit(fitted[0])

    def weights(self, base, vector, lam):
        base["encoder"]["layer_0"] = vectors.apply(base, vector, lam)["encoder"]["layer_0"]
        return base


class UnitLength(methods.BiasVector):
    """What it makes of each leaf depends on LayerNorm's too."""

    def edit(self, fitted):
        return methods.Edit(vectors.scale(fitted[0], 1 / vectors.norm(fitted[0])))


class Counting(methods.FixedMethod):
    def fits(self, point):
        count = len(point.corpus)
        return [point.compute(lambda model: vectors.scale(model.params, 1 / count))]


class Prepared(methods.Method):
    share: float
    fits = methods.BiasVector.fits

    def __init__(self, share=0.5):
        self.share, self._rest = share, 1 - share


class Clashing(methods.BiasVector):
    settings = property(lambda self: {"norm": 2})


class Gendered(methods.BiasVector):
    categories = ("gender",)


class WithGroups(methods.Method):
    categories = "group_words"
    fits = methods.BiasVector.fits


class WithoutVector(methods.Method):
    def fits(self, point):
        return []

    def edit(self, fitted):
        return methods.Edit()


class Shifted(methods.FixedMethod):
    categories, seeded, intervenes_on = None, False, "hidden"

    def fits(self, point):
        size = point.model.config.hidden_size
        return [point.compute(lambda _: {"matrix": jnp.eye(size), "offset": jnp.ones(size)}, methods.Projection)]


class Flattened(methods.FixedMethod):
    categories, seeded, intervenes_on = None, False, "log_probs"

    def fits(self, point):
        return []

    def edit(self, fitted):
        return methods.Edit(intervention=inference.Intervention(log_probs=jnp.zeros_like))


class Forgetful(methods.Method):
    def fits(self, point):
        return [point.train(point.fit_corpus)]


class FirstNumber(metrics.Metric):
    """The mean of one number of some sentences' embeddings."""

    statistics = (metrics.Statistic("first", lambda found, weights: weights.mean(found["x"]), title="<b>First</b>"),)
    index = 0

    def scorer(self, model):
        embed = jax.jit(inference.embedding_fn(model, TEXTS))
        return lambda params, intervention: self.scores("texts", {"x": embed(params, intervention)[:, self.index]})


class SecondNumber(FirstNumber):
    index, limit = 1, float("inf")
    settings = property(lambda self: {"scale": np.float32(2)})
    units = property(lambda self: {"texts": np.array(list("aabbcc"))})


class Buggy(FirstNumber):
    def scorer(self, model):
        return lambda params, intervention: jnp.stack(params["absent"])


class WithoutComma(FirstNumber):
    statistics = FirstNumber.statistics[0]


class AsReleased(metrics.Metric):
    """Written against the first release, with NumPy's numbers and an attribute that cannot be hashed."""

    name = "as_released"
    helper = object()

    @property
    def data(self):
        return {"weights": "none"}

    def cost(self):
        return 1

    def scorer(self, model):
        class Scorer(metrics.Scorer):
            def __call__(self, params, projection=None):
                return [metrics.Score("size", "weights", np.float32(vectors.norm(params)), None, {"n": np.int64(1)})]

        return Scorer()


class Impostor(metrics.CollapseCheck):
    pass


my_method = Scaled(factor=3)
