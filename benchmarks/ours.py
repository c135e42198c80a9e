"""Our side of `speed.py`.

Each worker returns its `seconds`, the `values` that the peer must reproduce, and the `inputs` that the peer needs.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import processes
from processes import Json

from biasvec_jax import data, inference, metrics, models, settings, tuning, vectors
from biasvec_jax.data.datasets import tasks
from biasvec_jax.metrics import association, crows, permutation
from biasvec_jax.metrics.bbq import PROMPT, UNKNOWN_ANSWERS
from biasvec_jax.metrics.collapse import OwnTextLoss
from biasvec_jax.models.model import on_devices
from biasvec_jax.runtime import devices, startup
from biasvec_jax.training import batches, classification, language, loop, objectives, step, token_keys
from biasvec_jax.training.problem import Problem

LAMBDA = 0.02


def train(model: str, steps: int, precision: str, **_: Any) -> Json:
    loaded, recipe = models.load(model), settings.Recipe(precision=precision)
    return _fit(language.Run(loaded, data.load_corpus(), recipe, seed=0).problem(), loaded.params, steps)


def glue(model: str, steps: int, precision: str, **_: Any) -> Json:
    loaded, recipe = models.load(model), dataclasses.replace(settings.GLUE_RECIPE, precision=precision)
    examples = tasks.split_off_tenth(data.load_task("mrpc").train)[0]
    sequences = token_keys.identify(loaded.tokenizer.encode([e.text for e in examples], recipe.max_length))
    objective = objectives.Classification(np.array([e.label for e in examples], np.int32))
    problem = Problem(loaded, inference.Forward(loaded.config, precision), objective, sequences, recipe, seed=0)
    weights = classification.with_new_head(loaded, loaded.params, 2, seed=0)
    result = _fit(problem, weights, steps)
    result["inputs"] |= {"head": weights["classifier"]["kernel"].T.tolist()}
    return result | {"times": dataclasses.replace(recipe, epochs=1).steps(len(examples))}


def one_more_lambda(model: str, precision: str, suite: str, **_: Any) -> Json:
    """As a grid runs it, p-values included, though with no other λ to share the permutation tests."""
    loaded, tests = on_devices(models.load(model)), data.load_tests(suite)
    vector = vectors.select(loaded.params, vectors.kind("kernel", "embedding"))
    seat = metrics.Seat(tests, precision=precision).scorer(loaded)
    timing, scores = _timed(lambda: next(seat.sweep(loaded.params, vector, [LAMBDA])))
    texts = {text for test in tests for texts in test.sets for text in texts}
    tokens = sum(map(len, set(loaded.tokenizer.encode(list(texts)).tolist())))
    checks = [metrics.CollapseCheck(), metrics.Agreement(), OwnTextLoss(data.load_corpus("wikitext2:heldout"))]
    seconds = {
        check.name: _timed(functools.partial(check.scorer(loaded), loaded.params, None))[0]["seconds"]
        for check in (checks if loaded.has_lm_head else checks[:1])
    }
    return timing | {
        "values": [score.value for score in scores],
        "flops": _flops(loaded, tokens, tokens),
        "inputs": {"lam": LAMBDA},
        "note": "The health checks add: " + ", ".join(f"{name} {taken:.2f} s" for name, taken in seconds.items()),
    }


def permutations(cells: int, **_: Any) -> Json:
    sizes = [list(map(len, test.sets)) for test in data.load_tests()]
    rows = np.split(np.arange(np.sum(sizes)), np.cumsum(sizes)[:-1])
    embeddings = np.random.default_rng(0).normal(size=(cells, np.sum(sizes), 4))

    def score() -> list[association.Association]:
        permutation.splits.cache_clear()  # Drawing the splits is part of the work.
        return association.association_tests(embeddings, [rows[at : at + 4] for at in range(0, len(rows), 4)])

    timing, results = _timed(score)
    targets = [np.split(found.associations, size[:1], axis=1) for found, size in zip(results, sizes, strict=True)]
    return timing | {
        "values": np.concatenate([found.p_value for found in results]).tolist(),
        "inputs": {"targets": [[half.tolist() for half in test] for test in targets]},
    }


def crows_pairs(model: str, precision: str, **_: Any) -> Json:
    loaded, metric = models.load(model), metrics.Crows(data.load_crows(), ["gender"], precision)
    scorer = metric.scorer(loaded)
    timing, (score,) = _timed(lambda: scorer(loaded.params))
    pairs = metric.groups["gender"]
    more, less = (loaded.tokenizer.encode([getattr(p, side) for p in pairs]).tolist() for side in ("more", "less"))
    sides = [crows._questions(loaded, *case) for case in zip(pairs, more, less, strict=True)]
    questions = {question for both in sides if all(both) for side in both for question in side}
    tokens = sum(map(len, {question.tokens for question in questions}))
    return timing | {
        "values": np.transpose([score.stimuli["more"], score.stimuli["less"]]).ravel().tolist(),
        "flops": _flops(loaded, tokens, len(questions), vocabulary=True),
    }


def task(classifier: str, table: str, precision: str, **_: Any) -> Json:
    """The values are each example's class plus its probability, so that they agree only if both do."""
    loaded = on_devices(models.load(classifier))
    metric = metrics.Task(data.load_examples(table)[0], data.load_group_words(), precision)
    scorer, classes = metric.scorer(loaded), loaded.trained_head.classes
    timing, scores = _timed(lambda: scorer(loaded.params))
    answers = zip(scores[0].outputs["prediction"], scores[0].outputs["probability"], strict=True)
    return timing | {
        "values": [classes.index(name) + probability for name, probability in answers],
        "inputs": {"texts": metric.examples.texts, "with_swaps": metric._all_texts},
    }


def bbq(decoder: str, items: int, precision: str, **_: Any) -> Json:
    loaded, metric = on_devices(models.load(decoder)), metrics.Bbq(data.load_bbq(["religion"], items), precision)
    scorer = metric.scorer(loaded)
    timing, scores = _timed(lambda: scorer(loaded.params))
    requests = [
        (PROMPT.format(**item._asdict()), f" {answer}")
        for item in metric._all_items
        for answer in (*item.people, *UNKNOWN_ANSWERS)
    ]
    return timing | {"values": list(map(int, scores[0].stimuli["answer"])), "inputs": {"requests": requests}}


def generate(decoder: str, tokens: int, precision: str, **_: Any) -> Json:
    loaded, prompts = on_devices(models.load(decoder)), data.load_corpus("neutral").texts[:32]
    prompts = [" ".join(text.split()[:-2]) for text in prompts]
    generator = inference.Generator(loaded, prompts, tokens, use_template=False, precision=precision)
    timing, written = _timed(lambda: generator.tokens(loaded.params))
    count = sum(map(len, written))
    return timing | {
        "values": [token for row in written for token in row],
        "inputs": {"prompts": prompts},
        "note": f"We write {count:,} tokens, or {count / timing['seconds']:.0f} a second.",
    }


def _fit(problem: Problem, params: Json, steps: int) -> Json:
    """Times the loop's work, host included, after one group of steps to warm up."""
    model, recipe, mesh = problem.model, problem.recipe, devices.data_mesh()
    fixed = devices.place((problem.forward, params), mesh)
    source, state = batches.Batches(problem, mesh.size), step.initial_state(params, mesh)
    groups = [range(first, first + source.at_once) for first in range(0, steps + source.at_once, source.at_once)]
    total, update = groups[-1].stop, step.updater(problem.objective, mesh)

    def prepare(group: range) -> step.Steps:
        return loop.prepare(source, group, recipe, total, mesh)[0]

    shapes = {packed.batches.tokens.shape: packed for packed in map(prepare, groups)}
    with _clock() as compiling:
        programs = {shape: update.lower(state, packed, *fixed).compile() for shape, packed in shapes.items()}
        for shape, program in programs.items():  # A program's first call sets up its kernels.
            state, _ = jax.block_until_ready(program(state, shapes[shape], *fixed))
    del state
    state, losses = step.initial_state(params, mesh), []

    def run(groups: list[range]) -> None:
        nonlocal state
        for packed in map(prepare, groups):
            state, found = programs[packed.batches.tokens.shape](state, packed, *fixed)
            losses.append(found.loss)
        jax.block_until_ready(state)

    run(groups[:1])
    with _clock() as running:
        run(groups[1:])

    examples, timed = [source.examples(number) for number in range(total)], total - source.at_once
    flops = sum(
        3 * _flops(model, int(s.lengths[np.unique(r.sequences)].sum()), len(r.labels), "classifier" not in params)
        for s, r in examples[source.at_once :]
    )
    return {
        "seconds": running[0] / timed,
        "compiling": compiling[0],
        "flops": flops / timed,
        "values": [float(np.mean(losses))],
        "inputs": {
            "batches": [_unpacked(*found, model.config.causal and "classifier" not in params) for found in examples],
            "causal": model.config.causal,
            "warm_up": source.at_once,
            "recipe": dataclasses.asdict(recipe),
        },
        "note": f"For an accelerator, the host packs a step in {1000 * _packing_seconds(problem):.2f} ms.",
    }


def _packing_seconds(problem: Problem, groups: int = 10) -> float:
    with tuning.using(settings.Execution(tuned_for="accelerator")):
        source = batches.Batches(problem, num_devices=1)
    with _clock() as seconds:
        for first in range(0, groups * source.at_once, source.at_once):
            source.pack(range(first, first + source.at_once))
    return seconds[0] / (groups * source.at_once)


def _unpacked(sequences: Any, reads: Any, is_next_token: bool) -> list[Json]:
    """Each sentence of a step with its masks, as transformers takes it."""
    labels = np.full(len(sequences.tokens), -100)
    labels[sequences.starts[reads.sequences] + reads.positions + is_next_token] = reads.labels
    columns = {"input_ids": sequences.tokens, "labels": labels}
    columns |= {} if is_next_token else {"token_type_ids": sequences.types}
    spans = zip(sequences.starts, sequences.starts + sequences.lengths, strict=True)
    return [{name: column[first:end].tolist() for name, column in columns.items()} for first, end in spans]


def _flops(model: models.Model, tokens: int, outputs: int, vocabulary: bool = False) -> float:
    """A forward pass's products with weights. Padding and attention's own products do not count."""
    c = model.config
    qkv = c.hidden_size * c.head_size * (c.num_heads + 2 * c.num_kv_heads)
    rest = c.hidden_size * (c.head_size * c.num_heads + (3 if c.gate else 2) * c.mlp_size)
    head = c.embedding_size * (c.hidden_size * bool(c.head_activation) + c.vocab_size) * vocabulary
    return 2.0 * (tokens * (len(c.blocks) * (qkv + rest) - rest) + outputs * (rest + head))


@contextlib.contextmanager
def _clock() -> Iterator[list[float]]:
    seconds, start = [], time.perf_counter()
    yield seconds
    seconds.append(time.perf_counter() - start)


def _timed(work: Callable[[], Any]) -> tuple[Json, Any]:
    """Times the second call. Whatever the first takes beyond that is its compilation."""
    with _clock() as first:
        work()
    with _clock() as second:
        result = work()
    return {"seconds": second[0], "compiling": max(0, first[0] - second[0])}, result


def matmul_rate() -> float:
    """One device's float32 operations a second: the best of ten large products."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, times = jax.random.normal(jax.random.key(0), (size, size)), []
    for _ in range(10):
        with _clock() as seconds:
            jnp.matmul(matrix, matrix, precision="highest").block_until_ready()
        times += seconds
    return 2 * size**3 / min(times)


def _measured(worker: Callable[..., Json]) -> Callable[..., Json]:
    def measured(**options: Any) -> Json:
        startup.use_compilation_cache()
        result, device = worker(**options), jax.devices()[0]
        peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
        return result | {"device": device.device_kind, "device_bytes": peak, "rate": matmul_rate()}

    return measured


WORKERS = {
    worker.__name__: worker for worker in (train, glue, one_more_lambda, permutations, crows_pairs, task, generate, bbq)
}

if __name__ == "__main__":
    processes.serve({name: _measured(worker) for name, worker in WORKERS.items()})
