"""The fields of methods and metrics as flags, and as the identity of results."""

import dataclasses
import json
import sys
from pathlib import Path

import manual
import pytest

from biasvec_jax import data, experiments, methods, metrics, results, settings, vectors
from biasvec_jax.cli import flags, main
from biasvec_jax.cli.run import GridFlags
from biasvec_jax.errors import BiasVecError
from biasvec_jax.experiments import loading
from biasvec_jax.experiments.plan import make_plan
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Grid, Recipe, Scoring, identity


def configured(*arguments):
    grid = flags.parse(GridFlags, arguments).grid
    return [method.with_values(grid.flag_values()).settings_owner for method in loading.load_methods(grid.methods)]


def test_a_method_brings_its_own_defaults():
    assert all(map(dataclasses.is_dataclass, [*metrics.METRICS.values(), *list(methods.METHODS.values())[1:]]))
    fair, paper, leace = configured("--methods=fair_random,random,leace")
    assert (fair.categories, fair.recipe.max_steps, fair.lambdas) == (("gender",), 200, (0.35, 0.7, 1, 1.4))
    assert (paper.corpus, paper.recipe, paper.lambdas) == ("stereoset", Recipe(), (1, 10, 100))
    assert (leace.categories, leace.recipe, leace.has_lambda) == (("gender",), None, False)


def test_a_plain_flag_sets_every_method_and_a_methods_own_flag_wins():
    arguments = ("--fair_learning_rate=3e-4", "--learning_rate=1e-3", "--epochs=2", "--lambdas=5", "--fair_push", "2")
    fair, paper, cda = configured("--methods=fair,bias_vector,cda", *arguments, "--fit_batch_size=7")
    assert fair == methods.Fair(push=2, lambdas=(5,), recipe=fair.recipe)
    assert fair.recipe.decisive() == Recipe(epochs=2, batch_size=32, learning_rate=3e-4, warmup_steps=8).decisive()
    assert paper == methods.BiasVector(lambdas=(5,), recipe=Recipe(epochs=2, learning_rate=1e-3))
    assert cda.recipe == dataclasses.replace(methods.Cda().recipe, batch_size=7)
    assert methods.Fair().with_values(Grid(recipe=Recipe()).flag_values()).recipe.decisive() == Recipe().decisive()


def test_a_control_that_is_named_has_the_settings_of_its_method_in_the_launch():
    _, shuffled, random = loading.load_methods([methods.Fair(push=3), "fair_shuffled", "fair_random"])
    assert shuffled.settings_owner.push == random.settings_owner.push == 3
    assert shuffled.control_of == random.control_of == ("fair",)


def test_a_metrics_own_flag_sets_that_metric_alone():
    arguments = ["--metrics=seat,perplexity", "--tests=demo", "--perplexity_corpus=neutral", "--seat_pooling=first"]
    grid = flags.parse(GridFlags, [*arguments, "--scoring_precision=bfloat16", "--seat_precision=float32"]).grid
    _, seat, perplexity = loading.load_metrics(grid, data.Sources())
    assert identity.settings_of(seat) == {"pooling": "first"}
    assert identity.settings_of(perplexity) == {"scoring_precision": "bfloat16"}


def test_help_lists_the_flags_of_the_methods_that_are_named(capsys):
    assert main.execute(["run", "--methods=fair,inlp", "--help"]) == 0
    shown = capsys.readouterr().out
    assert all(flag in shown for flag in ("--fair_push=1", "--fair_max_steps=200", "--inlp_rounds=", "--fit_rounds="))
    assert "--cda_" not in shown and "--inlp_learning_rate" not in shown


def test_a_setting_that_nothing_has_is_named(folders, caplog):
    grid = Grid(models=(str(folders["bert"]),), corpus="demo", scoring=Scoring(tests=("demo",)))
    with pytest.raises(BiasVecError, match="Did you mean 'bias_vector_epochs'"):
        make_plan(dataclasses.replace(grid, settings={"bias_vector_epoch": 1}), data.Sources())
    make_plan(dataclasses.replace(grid, settings={"fair_push": 2}), data.Sources())
    assert "--fair_push is not used" in caplog.text


@pytest.mark.parametrize("frozen", [False, True])
def test_a_users_dataclass_has_the_inherited_fields_too(frozen):
    @dataclasses.dataclass(frozen=frozen)
    class Mine(methods.Method):
        layers: tuple[int, ...]
        lambdas = (0.5,)
        fits = methods.BiasVector.fits

    mine = Mine((1, 2), recipe=Recipe(epochs=2))
    assert (mine.lambdas, mine.corpus) == ((0.5,), "stereoset")
    changed = identity.settings_of(mine.with_values({"mine_layers": (3,), "mine_epochs": 4, "batch_size": 8}))
    assert identity.settings_of(mine) | {"mine_layers": [3], "epochs": 4, "batch_size": 8} == changed


def test_data_counts_by_its_content_and_only_for_the_methods_that_declare_it(folders, tmp_path):
    def keys(name, words):
        (tmp_path / name).write_text(json.dumps({"gender": words}))
        given = {"corpus": "demo", "fit_corpus": "demo", "attribute_words": str(tmp_path / name)}
        grid = Grid(
            models=(str(folders["bert"]),),
            methods=("bias_vector", "sentence_debias"),
            scoring=Scoring(tests=("demo",)),
            **given,
        )
        plan = make_plan(grid, data.Sources())
        return {one.method: (one.key, one.fits) for manifest in plan.manifests for one in manifest.subjects}

    first, other = keys("a.json", [["he", "she"]]), keys("a.json", [["man", "woman"]])
    assert keys("moved.json", [["he", "she"]]) == first
    assert other["bias_vector"] == first["bias_vector"]
    assert all(now != then for now, then in zip(other["sentence_debias"], first["sentence_debias"], strict=True))


def test_two_methods_have_two_recipes_and_a_methods_own_flag_can_be_swept(launch, tmp_path, no_figures):
    flags = {"methods": "bias_vector,contrast", "lambdas": 1, "contrast_lambdas": 2, "max_steps": 2}
    assert launch(**flags, sweep="contrast_learning_rate=1e-3,2e-3") == (4, 4)  # One run is bias_vector's too.
    rows = results.read_results(tmp_path / "w").query("metric == 'lm_loss' and method != 'base'").fillna(0)
    found = sorted(zip(rows.method, rows["lambda"], rows.contrast_learning_rate, strict=True))
    assert found == [("bias_vector", 1, 0), ("contrast", 2, 1e-3), ("contrast", 2, 2e-3)]


IDEA = """
import dataclasses
from biasvec_jax import methods, vectors

@dataclasses.dataclass
class Scaled(methods.BiasVector):
    factor: float = 2.0

    def edit(self, fitted):
        return methods.Edit(vectors.scale(fitted[0], self.factor))

def flip(method, fitted):
    return methods.Edit(vectors.scale(method.edit(fitted).vector, -1))

flipped = methods.control(Scaled, "flipped", edit=flip)
"""


def test_a_users_control_follows_its_methods_flags_and_its_own_code(launch, cli, bert, elsewhere, no_figures):
    Path("mine.py").write_text(IDEA)
    flags = {"methods": "mine:Scaled,mine:flipped", "lambdas": 1, "scaled_factor": 3}
    assert launch(**flags) == (1, 3)
    assert Study.load("w").methods["flipped"].control_of == ["scaled"]
    (kept,) = map(vectors.Vector.load, Path("w/vectors").iterdir())
    flipped = experiments.load_edit("w", method="mine:flipped").vector
    assert float(vectors.dot(flipped, kept) / vectors.dot(kept, kept)) == pytest.approx(-3, rel=1e-5)

    Path("mine.py").write_text(IDEA.replace("-1)", "-0.5)"))
    del sys.modules["mine"]
    assert launch(**flags) == (0, 1)


def test_the_manuals_method_with_group_words_trains_on_what_it_says(folders, tmp_path):
    (code,) = manual.blocks("py", [Path(__file__).parent.parent / "docs/extending.md"])
    names = {"dataclasses": dataclasses, "methods": methods, "settings": settings, "__name__": "__main__"}
    exec(code, names)
    (tmp_path / "words.json").write_text('{"gender": [["he", "she"]]}')
    (tmp_path / "text.txt").write_text("Then he left.\nThen she left.\nA map.\n")
    given = {"fit_corpus": str(tmp_path / "text.txt"), "attribute_words": str(tmp_path / "words.json")}
    grid = Grid(
        models=(str(folders["bert"]),), methods=(names["FirstGroup"],), scoring=Scoring(tests=("demo",)), **given
    )
    (fit,) = make_plan(grid, data.Sources()).jobs[1].fits
    assert (list(fit.trained_on), fit.steps, fit.category) == (["Then he left."], 50, "gender")


def test_a_field_that_is_named_like_something_else_is_pointed_out(caplog):
    def with_field(name):
        return dataclasses.make_dataclass("Mine", [(name, float, 0.5)], bases=(methods.BiasVector,))

    mine = loading.load_method(with_field("learning_rate")).with_values({"mine_learning_rate": 0.2})
    assert (mine.learning_rate, mine.recipe) == (0.2, Recipe())
    assert "`point.train` does not use" in caplog.text
    with pytest.raises(BiasVecError, match="hides its function `weights`"):
        loading.load_method(with_field("weights"))


def test_an_instance_or_a_part_of_a_variant_picks_its_own_edit(launch, elsewhere, no_figures):
    Path("mine.py").write_text(IDEA)
    launch(methods="mine:Scaled,scaled_random", lambdas=1, sweep="scaled_factor=1,3")
    scaled, (kept,) = sys.modules["mine"].Scaled, map(vectors.Vector.load, Path("w/vectors").iterdir())
    edits = [
        experiments.load_edit("w", scaled(factor=3)),
        experiments.load_edit("w", scaled, variant="scaled_factor=3"),
        experiments.load_edit("w", "mine:Scaled_random", variant="scaled_factor=3"),
    ]
    assert [float(vectors.norm(edit.vector) / vectors.norm(kept)) for edit in edits] == pytest.approx([3] * 3, rel=1e-4)
    with pytest.raises(BiasVecError, match="No such cell"):
        experiments.load_edit("w", scaled(factor=3), variant="scaled_factor=1")
