import gc
import json
import re
import shutil
import types

import jax
import numpy as np
import pandas
import pytest
import tiny

from biasvec_jax import data, experiments, models, results, training, vectors
from biasvec_jax.cli import flags
from biasvec_jax.cli.run import GridFlags
from biasvec_jax.errors import BiasVecError
from biasvec_jax.experiments import jobs, plan, runner
from biasvec_jax.metrics import seat
from biasvec_jax.reports.report import Report
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Grid, Recipe, Scoring
from biasvec_jax.storage import tensors
from biasvec_jax.training import loop


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """They take most of a small grid's time, and `test_reports` covers them."""
    monkeypatch.setattr(Report, "write", lambda *_: None)


def frame(workdir):
    return results.read_results(workdir).sort_values(["category", "seed", "lambda", "test"], ignore_index=True)


def test_a_relaunch_does_only_what_is_missing(launch, cli, tmp_path):
    assert launch() == (1, 3)
    assert launch() == (0, 0)
    assert launch(lambdas="1,2,3", accumulate=1) == (0, 1)
    assert launch(seeds="0,1") == (1, 2)
    assert launch(metrics="seat,perplexity", perplexity_corpus="neutral") == (0, 3)
    assert launch(tests="demo-traits") == (0, 3)
    rows = frame(tmp_path / "w")
    assert rows.variant.isna().all()
    assert not rows.duplicated(["method", "seed", "lambda", "metric", "test"]).any()

    cell = next(path for path in (tmp_path / "w/cells").glob("*/*") if '"seat"' in path.read_text())
    assert {"subject", "metric", "fit_hashes", "versions"} <= json.loads(cell.read_text()).keys()
    cell.write_text(cell.read_text()[:100])
    assert sum(row["pending"] for row in cli.rows("status", workdir=tmp_path / "w")) == 1
    assert "damaged or cut off" in cli.log


def test_a_changed_setting_is_a_variant_and_a_moved_file_is_not(launch, folders, tmp_path):
    corpus = tmp_path / "c.txt"
    corpus.write_text("\n".join(data.load_corpus("demo").texts))
    launch(corpus=corpus, lambdas=1)
    moved = {
        "models": shutil.copytree(folders["bert"], tmp_path / "moved"),
        "corpus": corpus.rename(tmp_path / "d.txt"),
    }
    assert launch(lambdas=1, **moved) == (0, 0)
    assert launch(lambdas=1, **moved, kinds="embedding") == (0, 1)
    assert launch(lambdas=1, **moved, pooling="first") == (0, 2)
    assert launch(lambdas=1, **moved, epochs=1) == (1, 1)
    rows = frame(tmp_path / "w").query("test == 'demo-traits'")
    assert set(rows.model) == {str(tmp_path / "moved")}
    assert set(rows.variant) == {
        "pooling=mean",
        "pooling=first",
        "epochs=2 kinds=embedding,kernel,bias pooling=mean",
        "epochs=2 kinds=embedding,kernel,bias pooling=first",
        "epochs=2 kinds=embedding pooling=mean",
        "epochs=1 kinds=embedding,kernel,bias pooling=mean",
    }
    assert rows.value.nunique() == 6

    moved["corpus"].write_text("\n".join(data.load_corpus("demo").anti))
    assert launch(lambdas=1, **moved) == (1, 1)
    assert frame(tmp_path / "w").variant.str.extract(r"(corpus=d.txt#\w+)")[0].nunique() == 2


def test_shards_are_fixed_parts_that_give_the_whole(launch, cli, tmp_path):
    grid = {"categories": "gender,profession", "seeds": "0,1", "methods": "bias_vector,random"}
    assert launch(workdir=tmp_path / "whole", **grid) == (4, 17)
    parts = [launch(shard=f"{index}/3", **grid) for index in (2, 0)]
    assert sum(row["pending"] for row in cli.rows("status", workdir=tmp_path / "w")) > 0
    assert launch(shard="0/3", **grid) == (0, 0)
    parts.append(launch(shard="1/3", **grid))
    assert tuple(map(sum, zip(*parts, strict=True))) == (4, 17)
    assert frame(tmp_path / "w").equals(frame(tmp_path / "whole"))


def test_the_controls_share_two_runs_and_export_as_defined(launch, cli, bert, tmp_path):
    assert launch(methods="bias_vector,anti,random,contrast", lambdas=2) == (2, 5)
    edits = {}
    assert "Choose a --method" in cli.error("apply", workdir=tmp_path / "w", out=tmp_path / "x")
    assert "There is: 2.0" in cli.error("apply", workdir=tmp_path / "w", lambda_=3, out=tmp_path / "x")
    for method in ("bias_vector", "anti", "contrast"):
        cli("apply", workdir=tmp_path / "w", method=method, out=tmp_path / method)
        edits[method] = vectors.diff(bert.params, models.load(tmp_path / method).params, vectors.EVERYTHING)
    tuned = training.train(
        bert, data.load_corpus("demo"), Recipe(**{k: v for k, v in tiny.QUICK.items() if k != "corpus"})
    )
    tiny.assert_trees_close(edits["bias_vector"], vectors.scale(vectors.diff(tuned.params, bert.params), 2), atol=1e-6)
    tiny.assert_trees_close(edits["contrast"], vectors.diff(edits["bias_vector"], edits["anti"]), atol=1e-6)
    assert "demo-traits" in (tmp_path / "contrast/README.md").read_text()
    for kept in map(vectors.Vector.load, (tmp_path / "w/vectors").iterdir()):
        tiny.assert_trees_close(vectors.scale(kept.tree, 2), edits[kept.provenance["method"]], atol=1e-6)


def test_a_failed_cell_stops_nothing_and_is_tried_again(launch, cli, tmp_path, monkeypatch):
    score, calls = seat._SeatScorer.measure, []

    def fail_once(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise RuntimeError("The device fell over")
        return score(*arguments)

    monkeypatch.setattr(seat._SeatScorer, "measure", fail_once)
    launch(status=1, keep_vectors="none")
    base, edited = cli.rows("status", workdir=tmp_path / "w")
    assert (base["done"], edited["done"], edited["failed"]) == (3, 5, 1)
    assert re.fullmatch(r"RuntimeError in \S+test_grid.py, line \d+: The device fell over", edited["causes"])
    assert launch(keep_vectors="none") == (0, 1)
    assert not any((tmp_path / "w/failures").iterdir())


def test_a_run_that_diverges_fails_its_own_cells_once(launch, cli, tmp_path):
    assert launch(status=1, learning_rate=1e30, methods="bias_vector,random") == (1, 1)
    assert "not finite at step" in cli("status", workdir=tmp_path / "w")


def test_only_chosen_vectors_stay_and_no_curve_mixes_two(launch, cli, tmp_path, monkeypatch):
    launch(seeds="0,1", keep_vectors="first_seed")
    assert len(list((tmp_path / "w").rglob("*.safetensors"))) == 1
    assert "--keep_vectors=all" in cli.error("apply", workdir=tmp_path / "w", seed=1, lambda_=1, out=tmp_path / "x")
    assert launch(seeds=1, lambdas="1..3", keep_vectors="none") == (1, 1)  # On a CPU the same bits come out.

    fit = loop.fit

    def as_on_a_gpu(*arguments, **options):
        params, losses = fit(*arguments, **options)
        return vectors.scale(params, 1 + 1e-6), losses

    monkeypatch.setattr(loop, "fit", as_on_a_gpu)
    assert launch(seeds="0,1", lambdas=4, keep_vectors="none") == (1, 1 + 4)
    assert not any(row["pending"] for row in cli.rows("status", workdir=tmp_path / "w"))
    assert len(list((tmp_path / "w").rglob("*.safetensors"))) == 1


def test_a_dry_run_writes_nothing_and_room_is_checked_first(launch, cli, tmp_path, monkeypatch):
    launch(dry_run=True, seeds="0..2")
    assert "3 vectors or projections to fit, in 24 training steps, and 21 cells" in cli.out
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    launch(status=1)
    assert "--keep_vectors" in cli.log
    assert not (tmp_path / "w").exists()


def test_a_folder_with_someones_results_is_left_alone(launch, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert launch(status=1, workdir=tmp_path) == (0, 0)


def test_glue_is_a_metric_of_every_method(launch, cli, tmp_path):
    corpus = data.load_corpus("demo")
    pandas.DataFrame({"text": corpus.texts, "label": corpus.categories}).to_csv(tmp_path / "topic.csv")
    launch(metrics="glue", glue_tasks=tmp_path / "topic.csv", glue_epochs=1, lambdas=1)
    assert re.search(r"method +topic", cli.out)
    assert sorted(frame(tmp_path / "w").query("metric == 'glue_score'").method) == ["base", "bias_vector"]


def test_memory_does_not_grow_with_lambdas_or_seeds(folders, tmp_path, monkeypatch):
    add_scores, held = runner.Store.add_scores, []

    def measure(*arguments):
        held.append(sum(array.nbytes for array in jax.live_arrays()))
        add_scores(*arguments)

    monkeypatch.setattr(runner.Store, "add_scores", measure)
    scoring, recipe = Scoring(tests=("demo",), collapse_check=False), Recipe(epochs=1, batch_size=32, warmup_steps=0)
    grid = Grid(
        models=(str(folders["bert"]),),
        corpus="demo",
        seeds=(0, 1, 2),
        lambdas=(1, 2, 3, 4),
        recipe=recipe,
        scoring=scoring,
    )
    gc.collect()
    assert experiments.run(grid, tmp_path) == 0
    assert len(held) == 13
    assert max(held[1:]) <= max(held[1:5])  # The first seed's.
    assert np.ptp(held[1:]) < tensors.float32_size_of(models.load(folders["bert"]).params) * 1.1  # One edit, or none.


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """For the paper's models. Their small vocabularies spell words out, so the longest tests need more positions."""
    folder = tmp_path_factory.mktemp("stand_ins")
    return [models.load(tiny.save(name, folder / name, max_position_embeddings=1024)) for name in tiny.FAMILIES[:3]]


@pytest.mark.parametrize(
    ("name", "runs", "subjects"),
    [
        ("paper", 150, 3 + 450),
        ("reproduce", 150, 3 + 450),
        ("paper_batch512", 150, 3 + 450),
        ("paper_sweep", 150, 3 + 150 * 19),
        ("controls", 6, 1 + 45),
        ("short", 1, 5),
        ("smoke", 4, 9),
        ("table5", 3 * 83, 3 * 124),
    ],
)
@pytest.mark.slow
def test_each_config_parses_and_plans(name, runs, subjects, pytestconfig, stand_ins, monkeypatch, request):
    grid = flags.parse(GridFlags, [f"--flagfile={pytestconfig.rootpath}/configs/{name}.flags"]).grid
    sources = data.Sources(None if name == "smoke" else request.getfixturevalue("public_data"))
    monkeypatch.setattr(plan, "read", dict(zip(grid.models, stand_ins, strict=False)).get)
    planned = plan.make_plan(grid, sources)
    assert sum(len(job.fits) for job in planned.jobs) == runs
    assert len(planned.manifests[0].subjects) == subjects
    if name == "paper":
        loads = [sum(jobs.costs(jobs.shard(planned.jobs, index, 8))) for index in range(8)]
        assert max(loads) < 1.05 * min(loads)
        assert {fit.steps for job in planned.jobs if job.category == "gender" for fit in job.fits} == {270}
    if name == "reproduce":
        steps = {job.category: fit.steps for job in planned.jobs for fit in job.fits}
        assert (steps["gender"], steps["all"]) == (30, 150)


def test_combinations_follow_the_last_shard_and_export_as_defined(launch, cli, bert, tmp_path):
    grid = {"categories": "gender,profession", "seeds": "0,1", "lambdas": 2, "norm": 0.5}
    grid |= {"combine_seeds": "consensus", "combine_categories": "orthogonal"}
    for index in range(2):
        launch(shard=f"{index}/2", **grid)
        assert any(row["pending"] for row in cli.rows("status", workdir=tmp_path / "w")) == (index == 0)
    assert launch(**grid) == (0, 0)
    assert launch(status=1, **grid, keep_vectors="none") == launch(status=1, **grid | {"seeds": 0}) == (0, 0)
    assert "two or more --seeds" in cli.log

    kept = [vectors.Vector.load(path) for path in (tmp_path / "w/vectors").iterdir()]
    unit = {
        (v.provenance["category"], v.provenance["seed"]): vectors.scale(v.tree, 1 / vectors.norm(v.tree)) for v in kept
    }
    for number, (cell, expected) in enumerate(
        [
            ({"method": "bias_vector", "category": "gender", "seed": 1}, unit["gender", 1]),
            (
                {"method": "bias_vector:consensus_over_seeds", "category": "gender"},
                vectors.consensus([unit["gender", 0], unit["gender", 1]]),
            ),
            (
                {"category": "gender+profession", "seed": 1},
                vectors.orthogonal([unit["gender", 1], unit["profession", 1]]),
            ),
        ]
    ):
        cli("apply", workdir=tmp_path / "w", out=tmp_path / str(number), **cell)
        tiny.assert_trees_close(
            vectors.diff(bert.params, models.load(tmp_path / str(number)).params), expected, atol=1e-6
        )


def test_the_report_sees_inside_vectors_that_were_not_kept(launch, tmp_path):
    grid = {"methods": "bias_vector,anti,contrast", "seeds": "0,1", "lambdas": 1, "layers": -1}
    launch(**grid)
    top = vectors.layer(-1)
    kept = map(vectors.Vector.load, (tmp_path / "w/vectors").iterdir())
    trees = {(v.provenance["method"], v.provenance["seed"]): vectors.select(v.tree, top) for v in kept}
    shutil.rmtree(tmp_path / "w/vectors")
    norms, kinds, cosines = Report(Study.load(tmp_path / "w")).matrices

    contrasts = [vectors.diff(trees["bias_vector", seed], trees["anti", seed]) for seed in (0, 1)]
    expected = np.sqrt(np.mean([vectors.norm(tree) ** 2 for tree in contrasts]))
    assert norms.columns == ["whole", "input", "0", "1", "output"]
    np.testing.assert_allclose(norms.values[2], [expected, np.nan, np.nan, expected, np.nan], rtol=1e-5)
    assert sorted(kinds.rows[-2:]) == ["contrast(all): bias", "contrast(all): kernel"]
    same_seed = np.mean([vectors.cosine(trees["bias_vector", seed], trees["anti", seed]) for seed in (0, 1)])
    assert cosines.values[0, 1] == pytest.approx(same_seed, abs=0.05)
    assert cosines.values[2, 2] == pytest.approx(float(vectors.cosine(*contrasts)), abs=0.05)


@pytest.mark.slow
def test_every_metrics_change_has_an_interval_about_its_own_values(launch, public_data, tmp_path):
    scoring = {
        "metrics": "seat,crows,stereoset,perplexity",
        "scored_categories": "religion",
        "perplexity_corpus": "neutral",
    }
    launch(**scoring, data_dir=public_data, seeds="0,1", lambdas="0,20")
    report = Report(Study.load(tmp_path / "w"))
    changes = pandas.DataFrame(report.changes.rows()).set_index(["lambda", "metric", "test"])
    assert (changes.loc[0.0, ["change", "low", "high"]].abs() < 1e-9).all(axis=None)  # Paired, so the draws cancel.
    assert set(changes.resampled) == {f"seeds, {unit}" for unit in ("words", "pairs", "target terms", "texts", "nouns")}

    means = frame(tmp_path / "w").fillna({"lambda": -1}).groupby(["lambda", "metric", "test"]).value.mean()
    edited = changes.loc[20.0].drop("seat_mean_abs", level=0)
    np.testing.assert_allclose(edited.change, (means[20.0] - means[-1.0])[edited.index], atol=1e-9)
    assert ((edited.low < edited.change) & (edited.change < edited.high) & (edited.p_value <= edited.p_holm)).all()


def test_a_relaunch_mends_a_cut_off_vector_and_outline(launch, tmp_path):
    launch()
    for pattern, trained in (("vectors/*", 1), ("outlines/*", 0)):
        (path,) = (tmp_path / "w").glob(pattern)
        whole = path.read_bytes()
        path.write_bytes(whole[:-50])
        assert launch() == (trained, 0)
        assert path.read_bytes() == whole


def test_what_cannot_be_scored_is_refused_before_training(launch, cli, folders, tmp_path):
    rows = [f"{name},{text}" for name in ("targ1", "targ2", "attr1", "attr2") for text in ("a", "a " * 200)]
    (tmp_path / "t.csv").write_text("\n".join(["set,text", *rows]))
    assert launch(status=1, tests=tmp_path / "t.csv") == (0, 0)
    assert "is longer than the model's" in cli.log
    bare = shutil.copytree(folders["bert"], tmp_path / "bare")
    (bare / "vocab.txt").write_text("\n".join((bare / "vocab.txt").read_text().split()[:100]))
    launch(status=1, models=bare, dry_run=True)
    assert "If its files are cut off" in cli.log and "does not know" in cli.log
    (bare / "vocab.txt").unlink()
    launch(status=1, models=bare, dry_run=True)
    assert "has no tokenizer" in cli.log


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Grid(models="lab/model"), "must be a tuple"),
        (lambda: Recipe(precision="float16"), "Choose from: float32"),
        (lambda: experiments.run(Grid(), "unused", keep_vectors=True), "value of keep_vectors"),
        (lambda: vectors.select({"layer_0": {"kernel": 1.0}}, vectors.layer(8)), "accepts no leaf"),
    ],
)
def test_a_mistake_in_python_is_refused_as_a_flag_would_be(mistake, message):
    with pytest.raises(BiasVecError, match=message):
        mistake()
