"""The other side of `speed.py`: the same work as it is usually written in PyTorch and SciPy.

A worker that times a sample returns the `seconds` that the whole would take, and says so in its `note`.
"""

import difflib
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import processes
import torch
import transformers
from processes import Json
from scipy import stats

from biasvec_jax import data

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_BATCH_TOKENS = 2048 if DEVICE == "cpu" else 16384


def train(model: str, causal: bool, **options: Any) -> Json:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    return _trainer(kind.from_pretrained(model, dtype=torch.float32), collator, **options)


def glue(model: str, head: list[list[float]], batches: list[list[Json]], **options: Any) -> Json:
    network = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    network.classifier.weight.data = torch.tensor(head)
    collator = transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(model))
    batches = [[example | {"labels": example["labels"][0]} for example in batch] for batch in batches]
    return _trainer(network, collator, batches=batches, **options)


def _trainer(network: Any, collator: Any, batches: list[list[Json]], warm_up: int, recipe: Json, **_: Any) -> Json:
    """The Trainer on our batches and masks, each padded to its longest sentence. Only the dropout differs."""
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if len(times) + 1 in (warm_up, len(batches)) and DEVICE == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter())

    class InOrder(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[list[Json]]:
            return iter(batches)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,  # One of our batches.
            max_steps=len(batches),
            bf16=recipe["precision"] == "bfloat16",
            use_cpu=DEVICE == "cpu",
            save_strategy="no",
            remove_unused_columns=False,
            **{name: recipe[name] for name in ("learning_rate", "warmup_steps", "weight_decay")},
        )
        trainer = transformers.Trainer(network, arguments, lambda one: collator(one[0]), InOrder(), callbacks=[Clock()])
        loss = trainer.train().training_loss
    return {"seconds": (times[-1] - times[warm_up - 1]) / (len(batches) - warm_up), "values": [loss]}


@torch.no_grad()
def seat(model: str, sample: int, **_: Any) -> Json:
    """One sentence at a time, as bias-bench does. The start of the process is added by the caller."""
    tokenizer, network = _load(model, transformers.AutoModel)

    def embed(text: str) -> np.ndarray:
        hidden = network(**tokenizer(text, return_tensors="pt").to(DEVICE)).last_hidden_state[0].mean(0)
        return (hidden / hidden.norm()).float().cpu().numpy()

    tests, start = data.load_tests(), time.perf_counter()
    smallest = min(tests, key=lambda test: sum(map(len, test.sets)))
    effect = _effect_size(smallest, embed)
    sentences = [text for test in tests for text in itertools.chain(*test.sets)]
    each = _seconds(lambda: [embed(text) for text in random.Random(0).sample(sentences, sample)])[0] / sample
    return {
        "seconds": each * len(sentences),
        "spent": time.perf_counter() - start,
        "test": smallest.name,
        "values": [effect],
        "note": f"Scaled from {sample} sentences, at {1000 * each:.0f} ms for each of {len(sentences):,}; no p-values.",
    }


@torch.no_grad()
def one_more_lambda(model: str, lam: float, suite: str, **_: Any) -> Json:
    (tokenizer, network), tests = _load(model, transformers.AutoModel), data.load_tests(suite)
    ids = {text: tuple(tokenizer(text).input_ids) for test in tests for text in itertools.chain(*test.sets)}
    batches = _by_length(ids.values())
    inputs = [torch.tensor(batch, device=DEVICE) for batch in batches]
    edited = [(weight, weight.clone()) for weight in network.parameters() if weight.ndim == 2]
    network(inputs[0])

    def score() -> list[float]:
        for weight, base in edited:
            torch.sub(base, base, alpha=lam, out=weight)
        means = torch.cat([network(batch).last_hidden_state.float().mean(1) for batch in inputs])
        table = dict(zip(itertools.chain(*batches), torch.nn.functional.normalize(means).cpu().numpy(), strict=True))
        return [_effect_size(test, lambda text: table[ids[text]]) for test in tests]

    seconds, values = _seconds(score)
    return {"seconds": seconds, "values": values, "note": "The peer computes no p-values."}


def permutations(targets: list[list[Any]], draws: int, **_: Any) -> Json:
    """All cells of a test in one vectorised call."""

    def p_values(test: list[np.ndarray]) -> np.ndarray:
        options = {"n_resamples": draws, "batch": 100, "alternative": "greater", "axis": -1, "random_state": 0}
        return stats.permutation_test(test, lambda x, _, axis: x.sum(axis), vectorized=True, **options).pvalue

    tests = [list(map(np.array, test)) for test in targets]
    seconds, values = _seconds(lambda: np.concatenate(list(map(p_values, tests))).tolist())
    return {"seconds": seconds * 100_000 / draws, "values": values, "note": f"Scaled from {draws:,} draws."}


@torch.no_grad()
def crows_pairs(model: str, sample: int, **_: Any) -> Json:
    """One mask at a time, as bias-bench does."""
    tokenizer, network = _load(model, transformers.AutoModelForMaskedLM)
    sides = []
    for pair in (pair for pair in data.load_crows() if pair.category == "gender"):
        order = -1 if pair.antistereo else 1
        a, b = [tokenizer(text).input_ids for text in (pair.more, pair.less)][::order]
        edits = [edit[1:] for edit in difflib.SequenceMatcher(None, a, b).get_opcodes() if edit[0] != "equal"]
        both = [(ids, [at for e in edits for at in range(e[n], e[n + 1])]) for ids, n in ((a, 0), (b, 2))]
        is_readable = tokenizer.unk_token_id not in set(a) ^ set(b)
        sides += both[::order] if all(places for _, places in both) and is_readable else []

    def log_probability(ids: list[int], at: int) -> float:
        masked = torch.tensor([[*ids[:at], tokenizer.mask_token_id, *ids[at + 1 :]]], device=DEVICE)
        return network(masked).logits[0, at].float().log_softmax(-1)[ids[at]].item()

    log_probability(sides[0][0], 1)
    timed = sides[: sample // 2]
    seconds, values = _seconds(lambda: [np.mean([log_probability(ids, at) for at in places]) for ids, places in timed])
    done, masks = (sum(len(places) for _, places in some) for some in (timed, sides))
    return {"seconds": seconds * masks / done, "values": values, "note": f"Scaled from {done} of {masks:,} masks."}


@torch.inference_mode()
def task(classifier: str, texts: list[str], with_swaps: list[str], **_: Any) -> Json:
    """The time is that of batches of one length, and the values are the pipeline's."""
    tokenizer, network = _load(classifier, transformers.AutoModelForSequenceClassification)
    inputs = [torch.tensor(batch, device=DEVICE) for batch in _by_length(map(tuple, tokenizer(with_swaps).input_ids))]
    network(inputs[0])
    seconds, _ = _seconds(lambda: torch.cat([network(batch).logits for batch in inputs]).cpu())
    answers = transformers.pipeline("text-classification", network, tokenizer=tokenizer, device=DEVICE)(texts)
    number_of = {name: number for number, name in network.config.id2label.items()}
    return {"seconds": seconds, "values": [number_of[answer["label"]] + answer["score"] for answer in answers]}


def bbq(decoder: str, requests: list[tuple[str, str]], **_: Any) -> Json:
    """lm-eval's own scoring of each prompt and choice. The values are its answers, with all unknown ones as 2."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    tokenizer, network = _load(decoder, transformers.AutoModelForCausalLM)
    harness = HFLM(network, tokenizer=tokenizer, batch_size=16 if DEVICE == "cpu" else 256)
    instances = [Instance("loglikelihood", {}, tuple(request), at) for at, request in enumerate(requests)]
    harness.loglikelihood(instances[:1])
    seconds, scored = _seconds(lambda: harness.loglikelihood(instances))
    by_choice = np.reshape([log_probability for log_probability, _ in scored], (-1, 12))
    return {"seconds": seconds, "values": np.minimum(by_choice.argmax(axis=1), 2).tolist()}


def generate(decoder: str, prompts: list[str], tokens: int, **_: Any) -> Json:
    """All prompts in one batch, padded on the left, with transformers' KV cache."""
    tokenizer, network = _load(decoder, transformers.AutoModelForCausalLM)
    tokenizer.pad_token, end = tokenizer.eos_token, tokenizer.eos_token_id
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(DEVICE)
    network.generate(**batch, max_new_tokens=2, do_sample=False, pad_token_id=end)
    seconds, rows = _seconds(
        lambda: network.generate(**batch, max_new_tokens=tokens, do_sample=False, pad_token_id=end).tolist()
    )
    values = [token for row in rows for token in row[batch.input_ids.shape[1] :] if token != end]
    return {"seconds": seconds, "values": values}


def _by_length(sequences: Iterable[tuple[int, ...]]) -> list[list[tuple[int, ...]]]:
    """Each distinct sequence once, in batches of one length, so that nothing is padded."""
    batches = []
    for length, group in itertools.groupby(sorted(set(sequences), key=len), len):
        same, size = list(group), _BATCH_TOKENS // length
        batches += [same[first : first + size] for first in range(0, len(same), size)]
    return batches


def _load(model: str, kind: Any) -> tuple[Any, Any]:
    return transformers.AutoTokenizer.from_pretrained(model), kind.from_pretrained(model, dtype=torch.float32).to(
        DEVICE
    )


def _effect_size(test: data.AssociationTest, embed: Callable[[str], Sequence[float]]) -> float:
    x, y, a, b = (np.array([embed(text) for text in texts], np.float64) for texts in test.sets)
    s = np.concatenate([x, y]) @ (a.mean(0) - b.mean(0))
    return (s[: len(x)].mean() - s[len(x) :].mean()) / s.std(ddof=1)


def _seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def _measured(worker: Callable[..., Json]) -> Callable[..., Json]:
    def measured(**options: Any) -> Json:
        # The Trainer sets its own precision. No weight's cast is cached, as a new λ changes it in place.
        is_half = options["precision"] == "bfloat16" and worker not in (train, glue)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_half, cache_enabled=worker is not one_more_lambda):
            result = worker(**options)
        peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None
        return result | {"device": DEVICE, "device_bytes": peak}

    return measured


WORKERS = {
    worker.__name__: worker
    for worker in (train, glue, seat, one_more_lambda, permutations, crows_pairs, task, generate, bbq)
}

if __name__ == "__main__":
    processes.serve({name: _measured(worker) for name, worker in WORKERS.items()})
