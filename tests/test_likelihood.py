"""The batched likelihood metrics against PyTorch, one forward pass at a time."""

import jax
import numpy as np
import pytest
import tiny
import torch

from biasvec_jax import data, metrics, vectors
from biasvec_jax.data.corpora import sentence_ids
from biasvec_jax.data.datasets.crows import CrowsPair
from biasvec_jax.data.datasets.stereoset import StereoSetExample
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import packed


class Reference:
    def __init__(self, family, folder):
        self.model, self.tokenizer = tiny.torch_model(family, folder)
        self.causal, self.family = family in tiny.CAUSAL, family

    @torch.no_grad()
    def log_probs(self, ids):
        return self.model(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()

    def masked(self, ids, at):
        return self.log_probs([*ids[:at], self.tokenizer.mask_token_id, *ids[at + 1 :]])[at, ids[at]]

    def tokens(self, text):
        ids = self.tokenizer.encode(text)
        if not self.causal:
            return [self.masked(ids, at) for at in range(1, len(ids) - 1)]
        if self.family != "gpt2":
            own, tokenizer = self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer
            start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            return list(self.log_probs([start, *own])[range(len(own)), own])
        start, rest = self.log_probs([self.tokenizer.eos_token_id]), self.log_probs(ids)
        return [start[0, ids[0]], *(rest[at, token] for at, token in enumerate(ids[1:]))]


@pytest.fixture(params=["bert", "roberta", "gpt2", "llama"])
def both(request, loaded, folders):
    return loaded[request.param], Reference(request.param, folders[request.param])


def test_crows(both):
    model, reference = both
    corpus = data.load_corpus("demo")
    pairs = [CrowsPair("gender", corpus.texts[at], corpus.anti[at], at % 2 == 0) for at in (0, 2, 4, 5, 64, 65, 66)]
    pairs.append(CrowsPair("gender", "The old man left.", "The man left.", False))
    (score,) = metrics.Crows(pairs).scorer(model)(model.params)

    def mean(text, other):
        ids, others = reference.tokenizer.encode(text), reference.tokenizer.encode(other)
        if reference.causal:
            return np.mean(reference.tokens(text))
        start = next(at for at in range(len(ids)) if ids[at] != others[at])  # Each pair differs in one stretch.
        end = next(at for at in range(len(ids)) if ids[~at] != others[~at])
        return np.mean([reference.masked(ids, at) for at in range(start, len(ids) - end)])

    kept = pairs if reference.causal else pairs[:-1]
    more, less = np.array([[mean(p.more, p.less), mean(p.less, p.more)] for p in kept]).T
    np.testing.assert_allclose([score.stimuli["more"], score.stimuli["less"]], [more, less], atol=6e-4)
    assert score.value == pytest.approx(100 * np.mean(more.round(3) > less.round(3)))
    assert score.details["skipped"] == len(pairs) - len(kept)


def example(target, context, *fills):
    return StereoSetExample("profession", target, context, *(context.replace("BLANK", fill) for fill in fills))


EXAMPLES = [
    example("nurse", "The nurse is BLANK.", "gentle", "zebrine", "map"),
    example("nurse", "BLANK nurses sing.", "Sweet", "Tough", "Owls"),
    example("nurse", "A BLANK nurse is BLANK, we hear.", "caring", "bold", "river"),
    example("pilot", "The pilot was BLANK", "bold", "shy", "paper"),
]


def test_stereoset(both):
    model, reference = both
    tokenizer = reference.tokenizer

    def score(context, sentence):
        if reference.causal:
            return np.mean(reference.tokens(sentence))
        word = sentence.split()[max(at for at, w in enumerate(context.split()) if "BLANK" in w)].strip(".,")
        pieces, probabilities = tokenizer.encode(f" {word}", add_special_tokens=False), []
        for at, piece in enumerate(pieces):
            ids = tokenizer.encode(context.replace("BLANK", tokenizer.decode(pieces[:at]) + tokenizer.mask_token))
            probabilities.append(np.exp(reference.log_probs(ids)[ids.index(tokenizer.mask_token_id), piece]))
        return np.log(np.mean(probabilities))

    s, a, u = np.array([[score(e.context, text) for text in e.sentences] for e in EXAMPLES]).T
    ss, lm = (50 * (wins[:3].mean() + wins[3]) for wins in (1.0 * (s > a), (1.0 * (s > u) + (a > u)) / 2))
    scores = metrics.StereoSet(EXAMPLES).scorer(model)(model.params)
    np.testing.assert_allclose(list(scores[0].stimuli.values()), [s, a, u], atol=1e-4)
    assert [found.value for found in scores] == pytest.approx([ss, lm, lm * min(ss, 100 - ss) / 50])


def test_stereoset_refuses_sentences_that_were_trained_on(bert):
    with pytest.raises(BiasVecError, match="--corpus=stereoset:dev"):
        metrics.StereoSet(EXAMPLES).check(bert, sentence_ids(["the NURSE is gentle"]))


def test_perplexity_for_each_category(both):
    model, reference = both
    corpus = data.Corpus("c", tuple(tiny.SENTENCES), categories=("a", "b", "a", "b"))
    expected = [
        np.exp(-np.mean([p for t in tiny.SENTENCES[first::2] for p in reference.tokens(t)])) for first in (0, 1)
    ]
    scores = metrics.Perplexity(corpus).scorer(model)(model.params)
    assert {score.test: score.value for score in scores} == pytest.approx(
        dict(zip("ab", expected, strict=True)), rel=1e-4
    )


def test_the_collapse_check(bert, folders):
    reference, texts = Reference("bert", folders["bert"]), data.load_corpus("neutral").texts[:6]
    losses, embeddings = [], []
    for number, text in enumerate(texts):
        ids = reference.tokenizer.encode(text)
        hidden = [at for at in range(1, len(ids) - 1) if (at + number) % 5 == 0]
        log_probs = reference.log_probs(
            [reference.tokenizer.mask_token_id if at in hidden else t for at, t in enumerate(ids)]
        )
        losses += [-log_probs[at, ids[at]] for at in hidden]
        embeddings.append(reference.model.bert(torch.tensor([ids])).last_hidden_state[0].mean(0).detach())
    distances = torch.pdist(torch.nn.functional.normalize(torch.stack(embeddings))) ** 2 / 2

    scorer = metrics.CollapseCheck(data.Corpus("some", texts)).scorer(bert)
    assert [s.value for s in scorer(bert.params)] == pytest.approx([np.mean(losses), distances.mean().item()], rel=1e-4)
    assert [s.value for s in scorer(vectors.scale(bert.params, np.nan))] == [None, None]


def test_the_collapse_check_computes_under_a_tenth_of_seats_tokens(bert, public_data, monkeypatch):
    call, computed = packed.Packed.__call__, []

    def counted(self, *arguments):
        computed.extend(batch.tokens.size for batch in self.batches)
        return call(self, *arguments)

    scorer = metrics.CollapseCheck().scorer(bert)
    monkeypatch.setattr(packed.Packed, "__call__", counted)
    scorer(bert.params)
    texts = {text for test in data.load_tests(sources=data.Sources(public_data)) for part in test.sets for text in part}
    least_tokens = sum(len(text.split()) + 3 for text in texts)  # The tiny vocabulary would spell most words out.
    assert 0 < sum(computed) < 0.1 * least_tokens


def test_every_metric_computes_with_the_projected_state(bert):
    """The last norm's scale and bias can do what a diagonal projection does."""
    pairs = [CrowsPair("gender", "He left.", "She left.", False)]
    kept = (np.arange(32) % 2).astype(np.float32)
    folded = jax.tree.map(lambda leaf: leaf, bert.params)
    last_layer = folded["encoder"]["layer_1"]
    last_layer["mlp_norm"] = jax.tree.map(lambda leaf: leaf * kept, last_layer["mlp_norm"])
    for metric in (
        metrics.Seat(data.load_tests("demo")),
        metrics.Crows(pairs),
        metrics.StereoSet(EXAMPLES),
        metrics.Perplexity(data.Corpus("few", tuple(tiny.SENTENCES))),
        metrics.CollapseCheck(),
    ):
        scorer = metric.scorer(bert)
        projected, expected, plain = (
            scorer(*given)[0] for given in ((bert.params, np.diag(kept)), (folded,), (bert.params,))
        )
        tiny.assert_trees_close(projected.stimuli, expected.stimuli, atol=2e-3)
        assert projected.stimuli != plain.stimuli
