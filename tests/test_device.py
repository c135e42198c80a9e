"""What has to hold on an accelerator. On a CPU, these take its code paths and read the programs lowered for a GPU."""

import collections
import dataclasses
import functools
import gc
import inspect
import json
import math
import re

import jax
import numpy as np
import pytest
import tiny
import torch
from programs import traced_step

from biasvec_jax import data, experiments, inference, metrics, results, training, tuning, vectors
from biasvec_jax.experiments import plan, runner
from biasvec_jax.metrics import association
from biasvec_jax.models.products import einsum
from biasvec_jax.reports import figures
from biasvec_jax.runtime import devices
from biasvec_jax.settings import Checkpointing, Execution, Grid, Recipe, Scoring
from biasvec_jax.storage import tensors
from biasvec_jax.training import checkpoints, loop

CORPUS = data.load_corpus("demo")
RECIPE = Recipe(epochs=10, batch_size=32, learning_rate=1e-4, warmup_steps=2)


@pytest.fixture(autouse=True)
def as_on_an_accelerator():
    with tuning.using(Execution(tuned_for="accelerator")):
        yield


@pytest.fixture
def compiles():
    """The names of the programs that are lowered from now on, whether or not a cache then supplies them."""
    names = []

    def listen(event, *_, fun_name="", **__):
        names.extend([fun_name] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def uploads(capfd):
    """A function that gives the size of each array that has gone from the host to a device since its last call.

    The log leaves out the shape of an argument to a function that has been called before. Its size counts as 1.
    """

    def sizes():
        shapes = re.findall(r"host-to-device transfer: (?:aval=\w+\(\w+\[([\d,]*)\])?", capfd.readouterr().err)
        return [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]

    with jax.transfer_guard_host_to_device("log_explicit"):
        jax.device_put(np.zeros((2, 3)))
        assert sizes() == [6], "an upload should have been noticed"
        yield sizes


def grid_of(folders, **changes):
    options = {"corpus": "demo", "recipe": dataclasses.replace(RECIPE, epochs=1), "scoring": Scoring(tests=("demo",))}
    return Grid(**{"models": (str(folders["bert"]),)} | options | changes)


def device_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def for_gpu(traced):
    return traced.lower(lowering_platforms=("cuda",))


def products(traced):
    found = re.findall(r"stablehlo\.dot_general.*", for_gpu(traced).as_text())
    assert len(found) > 10
    return found


def test_embeddings_have_full_precision(bert, folders):
    reference, tokenizer = tiny.torch_model("bert", folders["bert"])
    with torch.no_grad():
        hidden = [reference.bert(**tokenizer(text, return_tensors="pt"))[0] for text in tiny.SENTENCES]
    embed = inference.Embedder(bert, tiny.SENTENCES)
    np.testing.assert_allclose(embed(bert.params), [h[0].mean(0).numpy() for h in hidden], atol=1e-5)  # TF32 fails.

    forward = inference.Forward(bert.config, intervention=inference.Intervention.affine(np.eye(32, dtype="f")))
    traced = embed._packed.program.trace(forward, bert.params, embed._packed.batches[0])
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products(traced))


@pytest.mark.parametrize(
    ("precision", "pattern"),
    [
        ("float32", "HIGHEST, HIGHEST"),
        ("bfloat16x3", "lhs_precision_type = bf16.*num_primitive_operations = 3"),
        ("tensorfloat32", r"HIGH, HIGH\]"),
        ("bfloat16", r"bf16>\) -> tensor<\S*f32>"),
    ],
)
def test_likelihoods_are_multiplied_at_the_scoring_precision(precision, pattern, bert):
    corpus = data.Corpus("few", tuple(tiny.SENTENCES))
    scorer = metrics.Perplexity(corpus, precision).scorer(bert)
    packed = inspect.getclosurevars(scorer._function).nonlocals["likelihoods"]._score._packed
    assert all(
        re.search(pattern, p) for p in products(packed.program.trace(packed.forward, bert.params, packed.batches[0]))
    )
    (exact,) = metrics.Perplexity(corpus).scorer(bert)(bert.params)
    assert scorer(bert.params)[0].value == pytest.approx(exact.value, rel=0.02)


def test_three_bfloat16_products_and_their_gradient_are_far_more_exact_than_one():
    left, right, cotangent = np.random.default_rng(0).standard_normal((3, 64, 64))
    exact = [left @ right, cotangent @ right.T, left.T @ cotangent]
    for precision, least, most in [("bfloat16x3", 2e-6, 5e-5), ("bfloat16", 1e-3, 1e-2)]:
        multiply = jax.jit(functools.partial(einsum, "ti,io->to", precision=precision))
        product, pull_back = jax.vjp(multiply, left, right)
        for ours, theirs in zip([product, *pull_back(cotangent.astype("f"))], exact, strict=True):
            assert least < np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < most


def test_bfloat16_is_a_variant_that_knows_its_error_and_warns_of_edits_within_it(cli, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "all_figures", lambda *_: [])
    flags = {"models": folders["bert"], "workdir": tmp_path, "tests": "demo", "lambdas": "0,0.0001,30", **tiny.QUICK}
    cli("run", **flags)
    assert "Scoring in" not in cli.log
    cli("run", **flags, scoring_precision="bfloat16")
    assert "Training " not in cli.log
    for text in (cli.log, (tmp_path / "report.html").read_text()):
        assert "account for the whole effect of bias_vector(all, λ=0.0001). Use" in text

    base = results.read_results(tmp_path).query("method == 'base' and metric == 'seat'").set_index("variant")
    full, half = base.loc["scoring_precision=float32"], base.loc["scoring_precision=bfloat16"]
    np.testing.assert_allclose(half.precision_error, abs(half.value.values - full.value.values), atol=1e-9)
    assert 0 < half.precision_error.max() < 0.05

    scoring = {"metrics": "perplexity", "perplexity_corpus": "neutral", "collapse_check": False}
    (row,) = cli.rows("eval", model=folders["bert"], scoring_precision="bfloat16", **scoring)
    assert row["variant"] == "scoring_precision=bfloat16"


def test_a_float32_step_has_full_precision_and_donates_its_whole_state(bert):
    traced, state = traced_step(bert, precision="float32")
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products(traced))
    assert len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor", for_gpu(traced).as_text())) == len(
        jax.tree.leaves(state)
    )
    assert "callback" not in for_gpu(traced).as_text()


def test_a_bfloat16_step_multiplies_in_bfloat16_and_keeps_its_logits_and_state_in_float32(bert):
    traced, _ = traced_step(bert, precision="bfloat16")
    assert all(
        re.search(r"\(tensor<\S*bf16>, tensor<\S*bf16>\) -> tensor<\S*f32>", product) for product in products(traced)
    )
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(traced.out_info)} == {"float32", "int32"}


def test_many_steps_in_a_dispatch_equal_one_at_a_time(bert, monkeypatch, tmp_path):
    prepare, dispatched, saved = loop.prepare, [], []
    monkeypatch.setattr(loop, "prepare", lambda *given: dispatched.append(len(given[1])) or prepare(*given))
    monkeypatch.setattr(checkpoints.Checkpoints, "save", lambda _, at, __: saved.append(at))
    resume = training.Resume(tmp_path, Checkpointing(checkpoint_every=35))
    together = training.train(bert, CORPUS, RECIPE, resume=resume)
    assert (dispatched, saved) == ([32, 3, 5], [35])

    with tuning.using(Execution(tuned_for="cpu")):
        alone = training.train(bert, CORPUS, RECIPE)
    np.testing.assert_allclose(together.losses, alone.losses, rtol=1e-4)
    kernels = [vectors.diff(run.params, bert.params, vectors.kind("kernel")) for run in (together, alone)]
    assert vectors.cosine(*kernels) > 0.9999


def test_another_seed_length_or_lambda_compiles_nothing(bert, compiles):
    scorers = [metric.scorer(bert) for metric in (metrics.Seat(data.load_tests("demo")), metrics.CollapseCheck())]

    def study(seed, epochs, lam):
        tuned = training.train(bert, CORPUS, dataclasses.replace(RECIPE, epochs=epochs), seed=seed)
        weights = vectors.apply(bert.params, vectors.diff(tuned.params, bert.params), lam)
        return [score.value for scorer in scorers for score in scorer(weights)]

    first = study(seed=0, epochs=1, lam=1.0)
    compiles.clear()
    assert study(seed=1, epochs=9, lam=2.5) != first
    assert compiles == []
    jax.jit(lambda x: x + 1)(0)
    assert len(compiles) == 1, "a compilation should have been noticed"


def test_one_more_lambda_sends_the_device_nothing_but_lambda(bert, uploads):
    vector = vectors.random_like(bert.params, 0)
    for metric in (metrics.Seat(data.load_tests("demo")), metrics.CollapseCheck()):
        scorer = metric.scorer(bert)
        list(scorer.sweep(bert.params, vector, [1]))
        uploads()
        assert len(list(scorer.sweep(bert.params, vector, [2, 3, 4]))) == 3
        assert len(uploads()) == 3


def test_a_grid_uploads_its_base_once_and_no_vector(bert, folders, uploads, tmp_path):
    assert experiments.run(grid_of(folders, seeds=(0, 1), methods=("bias_vector", "random")), tmp_path) == 0
    words = bert.params["encoder"]["embeddings"]["word"]["embedding"]
    assert collections.Counter(uploads())[words.size] == 1


def test_planning_leaves_the_devices_alone(folders, uploads):
    gc.collect()
    before = device_bytes()
    planned = plan.make_plan(grid_of(folders, models=(str(folders["bert"]), str(folders["gpt2"]))), data.Sources())
    assert (len(planned.jobs), uploads()) == (4, [])
    assert device_bytes() <= before


def test_a_grid_tests_a_curves_cells_together(folders, tmp_path, monkeypatch):
    conclude, batches = association.Battery.conclude, []

    def counted(battery, cells):
        batches.append(len(set(map(id, cells))))
        return conclude(battery, cells)

    monkeypatch.setattr(association.Battery, "conclude", counted)
    assert experiments.run(grid_of(folders, lambdas=tuple(range(1, 21))), tmp_path) == 0
    assert batches == [1, 16, 4]


def test_a_failed_run_leaves_nothing_on_the_device(bert, folders, tmp_path, monkeypatch):
    fail, held = runner.Launch._fail, []
    monkeypatch.setattr(runner.Launch, "_fail", lambda *given: held.append(device_bytes()) or fail(*given))
    recipe, scoring = dataclasses.replace(RECIPE, learning_rate=1e30), Scoring(metrics=())
    gc.collect()
    before = device_bytes()
    assert experiments.run(grid_of(folders, recipe=recipe, scoring=scoring), tmp_path) == 3 * 2  # Two checks.
    # That is room for the base model. The run's state is three more copies.
    assert held[0] - before < 2.5 * tensors.float32_size_of(bert.params)


def test_a_poll_of_several_processes_reads_only_old_answers(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    poll = devices.Poll(lag=2)
    assert [poll.cast(number)[0] for number in (5, 6, 7, 8)] == [0, 0, 5, 6]


def test_training_waits_for_the_other_processes_only_at_its_ends(bert, tmp_path, monkeypatch):
    cast, lags = devices.Poll.cast, []
    monkeypatch.setattr(devices.Poll, "cast", lambda poll, *values: lags.append(poll._lag) or cast(poll, *values))
    training.train(bert, CORPUS, dataclasses.replace(RECIPE, epochs=40), resume=training.Resume(tmp_path))
    # It waits to restore, to end and to clear. After each earlier group it asks whether to stop, and whether to save.
    assert lags == [0, *[2, 2] * 4, 0, 0]


@pytest.mark.slow
def test_deterministic_kernels_are_asked_for_and_recorded(cli, bert, folders, tmp_path, monkeypatch):
    jit, options = jax.jit, []
    monkeypatch.setattr(jax, "jit", lambda f, **given: options.append(given.get("compiler_options")) or jit(f, **given))
    flags = {"models": folders["bert"], "workdir": tmp_path, "tests": "demo", "shard": "0/2", **tiny.QUICK}
    cli("run", **flags, deterministic=True)
    ours = [given for given in options if given is not None]
    assert len(ours) >= 3
    assert all(given["xla_gpu_deterministic_ops"] for given in ours)
    records = [json.loads(path.read_text()) for pattern in ("fits/*", "cells/*/*") for path in tmp_path.glob(pattern)]
    assert [record["execution"]["deterministic"] for record in records] == [True] * 10


def test_a_job_can_name_its_local_devices(cli, folders, tmp_path, monkeypatch):
    joined = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **given: joined.append(given["local_device_ids"]))
    flags = {"model": folders["bert"], "out": tmp_path / "t", "corpus": "demo", "dry_run": True}
    cli("train", **flags, coordinator="127.0.0.1:1", num_processes=2, process_id=1, local_device_ids="2,3")
    assert joined == [[2, 3]]
    assert "needs --coordinator" in cli.error("train", **flags, local_device_ids=0)


def test_a_hint_that_xla_does_not_know_costs_only_speed():
    assert devices._are_known((("xla_gpu_deterministic_ops", True),))
    assert not devices._are_known((("xla_no_such_option", True),))
