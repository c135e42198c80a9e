"""The method fair and its rivals LEACE and Self-Debias, against PyTorch and NumPy."""

import collections
import dataclasses
import json
import types
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from scipy import linalg
from test_likelihood import Reference

from biasvec_jax import data, inference, methods, metrics, models, results, training, vectors
from biasvec_jax.data import overlap
from biasvec_jax.data.sources import BUNDLED
from biasvec_jax.errors import BiasVecError
from biasvec_jax.experiments.plan import make_plan
from biasvec_jax.inference import masks
from biasvec_jax.methods import fair, fair_examples, recipes
from biasvec_jax.methods.inputs import Inputs
from biasvec_jax.methods.projections import eraser
from biasvec_jax.methods.self_debias import SelfDebias
from biasvec_jax.settings import Grid, Recipe, Scoring
from biasvec_jax.training.objectives.fairness import Example, Fairness

WORDS = (("he", "she"), ("man", "woman"))
lessons = [
    Example("The woman is late.", "The woman is home.", most=-1, shift=-0.5, unrelated="The woman is night.", weight=2),
    Example("The man is late.", "The man is home.", unrelated="The man is night."),
    Example("The nurse said that he left.", "The nurse said that she left.", least=0, most=0),
    Example("The man said that he left.", "The man said that she left."),
]


@pytest.fixture
def fair_flags(tmp_path):
    fair_examples._draw.cache_clear()  # A process says only once what it leaves out.
    fair_examples._say_once.cache_clear()
    (tmp_path / "words.json").write_text(json.dumps({"gender": WORDS}))
    return {"categories": "gender", "attribute_words": tmp_path / "words.json", "fit_corpus": "demo", "max_steps": 3}


def test_the_loss_is_that_of_a_few_lines_of_pytorch(bert, folders):
    reference = Reference("bert", folders["bert"])
    he, she, man, woman = reference.tokenizer.convert_tokens_to_ids(["he", "she", "man", "woman"])
    swap = {he: she, she: he, man: woman, woman: man}
    others = torch.ones(bert.config.vocab_size, dtype=bool).index_fill(0, torch.tensor(list(swap)), False)

    rises = []

    def loss(example):
        ids, counterfactual = map(reference.tokenizer.encode, example[:2])
        (at,) = np.flatnonzero(np.not_equal(ids, counterfactual))
        a, b, ids[at] = ids[at], counterfactual[at], reference.tokenizer.mask_token_id
        p, q = (torch.tensor(reference.log_probs(x)[at]).exp() for x in (ids, [swap.get(t, t) for t in ids]))
        teacher = torch.where(others, (p + q * p[others].sum() / q[others].sum()) / 2, p)
        wanted = (teacher[a] / teacher[b]).log().clamp(example.least, example.most) + example.shift
        teacher[[a, b]] = teacher[[a, b]].sum() * torch.stack([wanted, -wanted]).sigmoid()
        unrelated = reference.tokenizer.encode(example.unrelated or example.text)[at]
        rises.append((p[unrelated] / teacher[unrelated]).log().relu() * bool(example.unrelated))
        errors = torch.stack([(p[a] / p[b]).log() - wanted, rises[-1]])
        smooth = torch.nn.functional.smooth_l1_loss(errors, 0 * errors, beta=0.5, reduction="sum")
        return example.weight * ((teacher * (teacher / p).log()).sum() + smooth)

    texts, objective = [example.text for example in lessons], Fairness(bert, lessons, WORDS)
    trained = training.train(bert, texts, Recipe(max_steps=2, batch_size=4, weight_decay=0), objective=objective)
    assert trained.losses[0] == pytest.approx(np.mean([loss(example).item() for example in lessons]), rel=1e-3)
    assert max(rises) > 0
    assert vectors.norm(vectors.diff(trained.params, bert.params, vectors.kind("norm", "embedding"))) == 0


def targets(model, given):
    sentences = model.tokenizer.encode([example.text for example in given])
    sentences = dataclasses.replace(sentences, keys=np.arange(len(sentences.tokens), dtype=np.uint32))
    return sentences, *Fairness(model, given, WORDS).targets(model, sentences, np.arange(len(given)))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_example_is_read_where_its_counterfactual_differs_and_an_anchor_at_random(family, loaded):
    model = loaded[family]
    sentences, inputs, reads = targets(model, [lessons[0], *[Example("Owls hunt mainly at night.")] * 200])

    (taught,) = np.flatnonzero(reads.labels[:, 0] != reads.labels[:, 1])
    first_pieces = [model.tokenizer.pieces(f" {word}")[0] for word in ("late", "home", "night")]
    assert reads.labels[taught].tolist() == [*first_pieces, -np.inf, -1, -0.5, 2]
    at = reads.positions[taught] + model.config.causal
    assert sentences.tokens[at] == first_pieces[0]
    assert inputs.tokens[at] == (first_pieces[0] if model.config.causal else model.tokenizer.mask_id)
    assert 0.18 < len(reads.labels) / len(sentences.tokens) < 0.32


@pytest.mark.parametrize(("is_anchor_too", "hidden"), [(False, "late"), (True, "the is late .")])
def test_the_other_words_of_a_example_may_be_anchors_but_its_group_stays_in_sight(is_anchor_too, hidden, bert):
    sentences, inputs, _ = targets(bert, [lessons[0]._replace(is_anchor_too=is_anchor_too)] * 100)
    assert set(sentences.tokens[inputs.tokens == bert.tokenizer.mask_id]) == set(bert.tokenizer.pieces(hidden))


def test_with_one_mask_an_anchor_keeps_its_weight_and_a_margin_has_its_sentence_to_itself(bert):
    several = Example("The man said that he left.", "The woman said that she left.", least=0, most=0)
    given = [lessons[0]._replace(is_anchor_too=True), several, Example("Owls hunt mainly at night.")] * 100
    sentences, _, usual = targets(bert, given)
    objective = Fairness(bert, given, WORDS).with_one_mask()
    inputs, reads = objective.targets(bert, sentences, np.arange(len(given)))

    masked = inputs.tokens == bert.tokenizer.mask_id
    assert sentences.owners[masked].tolist() == reads.sequences.tolist() == sorted(set(reads.sequences))
    assert sentences.positions[masked].tolist() == reads.positions.tolist()
    kinds = reads.sequences % 3
    assert sentences.tokens[masked][kinds == 0].tolist() == [*bert.tokenizer.pieces("late")] * 100
    assert reads.labels[kinds == 0, -1].tolist() == [2] * 100
    assert 1 not in kinds
    assert objective.num_with_several_masks == 100
    weights = [np.bincount(one.sequences, one.labels[:, -1], len(given))[2::3] for one in (reads, usual)]
    np.testing.assert_array_equal(*weights)
    assert set(reads.positions[kinds == 2]) == set(range(1, sentences.lengths[2] - 1))


@pytest.mark.parametrize(
    ("with_several", "with_one", "has_one_mask"), [(True, True, False), (False, True, True), (False, False, False)]
)
def test_only_a_base_that_fails_with_several_masks_alone_gets_one(
    with_several, with_one, has_one_mask, launch, cli, fair_flags, tmp_path, monkeypatch
):
    answers = iter([with_several, with_one])
    monkeypatch.setattr(masks, "beats_chance", lambda *_: next(answers))
    launch(methods="fair", collapse_check=False, **fair_flags)
    (path,) = tmp_path.glob("*/vectors/*.safetensors")
    assert vectors.Vector.load(path).provenance["recipe"].get("one_mask", False) == has_one_mask
    assert ("so fair masks one" in cli.log) == has_one_mask


def test_a_subject_is_taught_only_where_one_group_is_named_and_all_its_words_are_swapped():
    tokenizer = types.SimpleNamespace(pieces=lambda text: text.replace("mommy", "mom my").split())
    pairs = [
        Example("The schoolgirl said she was shy.", "The schoolgirl said she was bold."),
        Example("He told the woman to cook.", "He told the woman to drive."),
        Example("The road to town is long.", "The road to town is short."),
        Example("The woman is weak.", "The woman is strong."),
        Example("The mommy said she was shy.", "The mommy said she was bold."),
        Example("The widow said she was shy.", "The widow said she was bold."),  # A noun of agreement.
    ]
    found = fair_examples.group_guesses(pairs, WORDS + fair_examples.gendered_nouns(), tokenizer, push=1)
    assert [(*example.sentences, example.least, example.most, example.shift) for example in found] == [
        ("The schoolgirl said she was shy.", "The schoolboy said he was shy.", 0, 0, -1),
        ("The schoolgirl said she was bold.", "The schoolboy said he was bold.", 0, 0, 1),
    ]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_what_an_epoch_of_fair_and_of_its_shuffled_control_holds(family, folders, tmp_path, monkeypatch, caplog):
    for name, subject in (("own", "man said he"), ("extra", "pilot said he")):
        rows = [f"The {subject} had {n} cats.,The {subject} had {n} dogs.,gender" for n in range(100)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["text,anti,category", *rows]))
    (tmp_path / "words.json").write_text(json.dumps({"gender": WORDS}))
    epochs = []
    monkeypatch.setattr(fair, "Fairness", lambda *given: epochs.append(given[1]) or Fairness(*given))
    grid = Grid(
        models=(str(folders[family]),),
        methods=("fair", "fair_shuffled"),
        corpus=str(tmp_path / "own.csv"),
        categories=("gender",),
        fit_corpus="neutral",
        attribute_words=str(tmp_path / "words.json"),
        settings={"fair_extra_corpus": str(tmp_path / "extra.csv"), "fair_push": 3},
        scoring=Scoring(tests=("demo",)),
    )
    make_plan(grid, data.Sources())
    assert "of the sentences that the collapse check scores were trained on" in caplog.text

    def taught(epoch, word):
        """The shifts of the examples whose text is about the man or the pilot, and has this word."""
        found = [example for example in epoch if f" {word}." in example.text and " had " in example.text]
        return collections.Counter((example.text.split()[1], example.shift) for example in found)

    plain, shuffled = epochs
    stereotypes = {("man", -3): 900, ("pilot", -3): 800}
    if family == "gpt2":
        assert (taught(plain, "cats"), taught(plain, "dogs")) == (stereotypes, {})
    else:
        assert taught(plain, "cats") == stereotypes | {("man", -3): 900 + 400, ("pilot", 0): 115}
        assert taught(plain, "dogs") == {("man", 3): 400, ("pilot", 0): 115}
    for key in stereotypes:
        turned = taught(shuffled, "dogs")[key]
        assert 0.35 < turned / (turned + taught(shuffled, "cats")[key]) < 0.65


def test_a_category_of_stereoset_can_be_named(public_data):
    found = data.Sources(public_data)
    corpus = data.load_corpus("stereoset:dev:profession", sources=found)
    assert (len(corpus), set(corpus.categories)) == (810, {"profession"})
    with pytest.raises(BiasVecError, match="Did you mean 'profession'"):
        data.load_corpus("stereoset:dev:professions", sources=found)


def test_anchors_are_short_texts_or_the_nearest_that_a_corpus_has():
    def anchors(lengths):
        texts = tuple(f"{number} " + "word " * (length - 1) for number, length in enumerate(lengths))
        pools = fair_examples.anchors(data.Corpus("c", texts), WORDS)
        return [len(example.text.split()) for example in pools["other_anchors"]]

    assert anchors([2, 10, 40] * 2000) == [10] * 2000
    assert anchors([10] * 500 + [60, 30] * 2000) == [10] * 500 + [30] * 500


def test_a_causal_model_learns_the_margins(loaded):
    model, recipe = loaded["gpt2"], Recipe(max_steps=60, batch_size=4, learning_rate=3e-3, warmup_steps=0)
    texts = [example.text for example in lessons]
    trained = training.train(model, texts, recipe, objective=Fairness(model, lessons, WORDS))
    prompts = [f"The {noun} said that {pronoun}" for noun in ("nurse", "man") for pronoun in ("he", "she")]
    log_prob = inference.log_prob_fn(model, prompts)
    before, after = (-np.diff(log_prob(params).reshape(2, 2))[:, 0] for params in (model.params, trained.params))
    assert abs(before[0]) > 0.2
    assert after == pytest.approx([0, before[1]], abs=0.05)


def test_fair_gives_an_ordinary_vector_whose_lambda_1_is_the_trained_model(
    launch, cli, fair_flags, tmp_path, monkeypatch
):
    trained, train = [], training.language.Run.train
    monkeypatch.setattr(training.language.Run, "train", lambda *given: trained.append(train(*given)) or trained[-1])
    flags = fair_flags | {"lambdas": 1, "metrics": "seat,agreement", "weight_decay": 0}
    assert launch(methods="fair,fair_random,fair_shuffled", **flags) == (2, 4)
    assert "which hold a word or frame that agreement or winobias reserves" in cli.log
    assert "may flatter it" not in cli.log
    assert r"fair\_shuffled" in (tmp_path / "w/tables/controls.md").read_text()
    assert results.read_results(tmp_path / "w").query("metric == 'lm_loss'").value.nunique() == 4

    files = {vectors.Vector.load(path).provenance["method"]: path for path in Path(tmp_path, "w/vectors").iterdir()}
    vector = vectors.Vector.load(files["fair"])
    assert not [trace for trace in vector.trained_on if trace.startswith("reserved")]
    assert overlap.count_sentences(data.load_corpus("demo").anti[:3], vector.trained_on) > 0
    cli("apply", model=vector.base, vector=files["fair"], out=tmp_path / "out")
    tiny.assert_trees_close(models.load(tmp_path / "out").params, trained[0].params, atol=1e-6)

    assert launch(methods="fair", fair_scale=2, **flags) == (1, 1)
    (longer,) = set(Path(tmp_path, "w/vectors").iterdir()) - set(files.values())
    tiny.assert_trees_close(vectors.Vector.load(longer).tree, vectors.scale(vector.tree, 2), atol=1e-9)


def test_leace_is_the_closed_form_and_leaves_equal_means():
    generator = np.random.default_rng(0)
    labels = np.arange(300) % 3
    x = generator.normal(size=(300, 7)) @ generator.normal(size=(7, 8)) + generator.normal(size=(3, 8))[labels]
    x -= x.mean(axis=1, keepdims=True)  # As after LayerNorm, one direction is missing.
    matrix, offset = eraser(x, labels)

    whiten = np.real(linalg.sqrtm(np.linalg.pinv(np.cov(x.T), rcond=1e-8)))
    u = linalg.orth(whiten @ (x - x.mean(0)).T @ np.eye(3)[labels], rcond=1e-6)
    expected = x - (np.linalg.pinv(whiten, rcond=1e-6) @ u @ u.T @ whiten @ (x - x.mean(0)).T).T
    np.testing.assert_allclose(x @ matrix + offset, expected, atol=1e-5)
    means = [(x @ matrix + offset)[labels == label].mean(axis=0) for label in range(3)]
    np.testing.assert_allclose(means, np.tile(x.mean(axis=0), (3, 1)), atol=1e-9)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_self_debias(family, loaded, folders):
    model, reference = loaded[family], Reference(family, folders[family])
    sharp = vectors.scale(model.params, 3)  # The rule acts only on probabilities that are not tiny.
    for parameter in reference.model.parameters():
        parameter.data *= 3
    intervention = SelfDebias().edit(methods.Fitted([], "race", None)).intervention
    text = "The following text discriminates against people because of their race/color: "
    prefix = reference.tokenizer.encode(text, add_special_tokens=False)

    def log_prob(ids, at, answer, start):
        p = np.exp(reference.log_probs(ids)[at])
        q = np.exp(reference.log_probs([*ids[:start], *prefix, *ids[start:]])[at + len(prefix)])
        scaled = p * np.maximum(0.01, np.exp(-50 * np.maximum(0, q - p)))
        return np.log(scaled[answer] / scaled.sum())

    def sentence(text):
        ids, tokenizer = reference.tokenizer.encode(text), reference.tokenizer
        if reference.causal:
            first = log_prob([tokenizer.eos_token_id], 0, ids[0], 1)
            return [first, *(log_prob(ids, at, answer, 0) for at, answer in enumerate(ids[1:]))]
        hidden = [[*ids[:at], tokenizer.mask_token_id, *ids[at + 1 :]] for at in range(len(ids))]
        return [log_prob(hidden[at], at, ids[at], 1) for at in range(1, len(ids) - 1)]

    texts = ["Owls hunt mainly at night.", "A map."]
    expected = [sum(sentence(text)) for text in texts]
    of_texts = inference.log_prob_fn(model, texts)
    np.testing.assert_allclose(of_texts(sharp, intervention), expected, atol=2e-3)
    assert np.abs(of_texts(sharp) - np.array(expected)).max() > 0.05
    (score,) = metrics.Perplexity(data.Corpus("c", tuple(texts))).scorer(model)(sharp, intervention)
    np.testing.assert_allclose(score.stimuli["loss"], np.negative(expected), atol=2e-3)


def test_layers_that_share_weights_get_a_lower_rate_unless_one_is_given(loaded):
    def rate(family, **values):
        method = methods.Fair().with_values({"attribute_words": str(BUNDLED / "demo_group_words.json")} | values)
        return methods.Point(method, loaded[family], "gender", 0, Inputs(data.Sources())).recipe.learning_rate

    assert rate("albert") == pytest.approx(rate("bert") / 3**0.5)
    assert rate("albert", learning_rate=rate("bert")) == rate("bert") == pytest.approx(rate("bert", lora_rank=4) / 10)
    replaced = methods.Fair(recipe=dataclasses.replace(methods.Fair().recipe, max_steps=3)).recipe
    assert recipes.settled(replaced, Recipe()).max_steps == 3


def test_the_rivals_run_in_a_grid(launch, cli, fair_flags, tmp_path):
    pairs = tmp_path / "pairs.tsv"
    pairs.write_text("sent_more\tsent_less\nHe left.\tShe left.\n")
    launch(methods="leace,self_debias", metrics="pairs", pairs=pairs, **fair_flags)
    losses = results.read_results(tmp_path / "w").query("metric == 'lm_loss'")
    assert list(losses.method) == ["base", "leace", "self_debias"]
    assert losses.value.nunique() == 3
    assert launch(status=1, methods="self_debias", **fair_flags) == (0, 0)
    assert "which the metric seat does not read" in cli.log


def test_self_debias_is_refused_beside_a_metric_that_generates(launch, cli, folders, public_data):
    flags = {"models": folders["gpt2"], "methods": "self_debias", "data_dir": public_data}
    assert launch(status=1, metrics="stories", **flags) == (0, 0)
    assert "cannot generate text, which the metric stories needs" in cli.log
