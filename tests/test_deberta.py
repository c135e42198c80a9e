"""DeBERTa-v3 beside PyTorch, and the SentencePiece files of DeBERTa and CamemBERT."""

import re
import shutil

import jax
import numpy as np
import pandas
import pytest
import safetensors.numpy
import sentencepiece
import tiny
import torch
import transformers
from test_classifiers import answers, save_classifier, scores
from test_families import change_config
from test_long_texts import LONG, SHORT
from test_models import assert_matches_pytorch, rewritten

from biasvec_jax import inference, models, training, tuning, vectors
from biasvec_jax.batching import packing
from biasvec_jax.errors import BiasVecError
from biasvec_jax.models import attention, hub, positions
from biasvec_jax.models.config import LogBuckets
from biasvec_jax.models.families.base import Unsupported
from biasvec_jax.models.model import tokenizer_hashes
from biasvec_jax.settings import Execution, Recipe
from biasvec_jax.training import classification

DEBERTA = "deberta-v2"
PAIRS = [(first, second) for first in tiny.SENTENCES[:3] for second in tiny.SENTENCES[2:]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"max_position_embeddings": 2048, "max_relative_positions": 40, "position_buckets": 16}
    return tiny.save(DEBERTA, tmp_path_factory.mktemp("deberta") / "m", **sizes)


@pytest.fixture(scope="module")
def model(folder):
    return models.load(folder)


def class_logits(model, weights, texts):
    """The logits of a classifier, with all the texts packed into one row."""
    sequences = model.tokenizer.encode_as_deployed(texts, None)
    layout = packing.Layout(sequences, packing.Reads.one_each(sequences, last=False), [[range(len(texts))]])
    stacked, _ = layout.pack(packing.Shape(1, packing.row_length(sequences.lengths.sum(keepdims=True)), len(texts)))
    batch = packing.Batch(*(array[0] for array in stacked))
    return jax.jit(inference.Forward(model.config).class_logits)(weights, batch)


def assert_classifies_as_pytorch(model, pairs, atol):
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(model._folder)
    inputs = transformers.AutoTokenizer.from_pretrained(model._folder)(
        *map(list, zip(*pairs, strict=True)), padding=True, truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = reference(**inputs).logits
    found = class_logits(model, {"encoder": model.params["encoder"], **model.trained_head.params}, pairs)
    np.testing.assert_allclose(found, expected, atol=atol, rtol=0)


@pytest.mark.parametrize("scale", [(256, 512), (256, 1024), (128, 512), (16, 40), (5, 7), (2, 3), (10, 21)])
def test_the_buckets_are_pytorchs_at_every_distance(scale):
    of_pytorch = transformers.models.deberta_v2.modeling_deberta_v2.make_log_bucket_position
    expected = (of_pytorch(torch.arange(-1999, 2000), *scale) + scale[0]).clamp(0, 2 * scale[0] - 1)
    np.testing.assert_array_equal(positions.log_buckets(2000, LogBuckets(*scale)), expected)


def test_an_export_matches_pytorch_packed_and_alone(model, tmp_path):
    params = jax.tree.map(lambda leaf: leaf * 1.1, model.params)
    models.save(model, params, tmp_path / "out")
    _, info = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    again = models.load(tmp_path / "out")
    tiny.assert_trees_close(again.params, params, atol=0)
    assert_matches_pytorch(again, DEBERTA, tmp_path / "out", atol=2e-5)


def test_a_long_text_among_short_ones_has_pytorchs_embedding_and_gradient(model, folder, tmp_path):
    texts = [*SHORT[:3], LONG]
    assert model.tokenizer.encode([LONG]).lengths[0] > attention.LONGEST_WHOLE_ROW
    reference, tokenizer = tiny.torch_model(DEBERTA, folder)
    expected = torch.stack([reference.deberta(**tokenizer(t, return_tensors="pt"))[0][0].mean(0) for t in texts])
    cotangent = np.random.default_rng(0).normal(size=expected.shape).astype(np.float32)
    expected.backward(torch.tensor(cotangent))

    found, pull_back = jax.vjp(inference.embedding_fn(model, texts), model.params)
    np.testing.assert_allclose(found, expected.detach(), atol=2e-5, rtol=0)
    models.save(model, pull_back(cotangent)[0], tmp_path / "gradient")
    gradient = safetensors.numpy.load_file(tmp_path / "gradient/model.safetensors")
    for name, parameter in reference.deberta.named_parameters(prefix="deberta"):
        np.testing.assert_allclose(gradient[name], parameter.grad, atol=1e-4, rtol=0, err_msg=name)


def test_a_long_row_has_no_array_for_every_pair_of_tokens_in_either_pass(model):
    length = 1152
    row, slot = np.zeros((1, length), np.int32), np.zeros(1, np.int32)
    batch, forward = packing.Batch(row, row, row, row, row, slot, slot, slot), inference.Forward(model.config)
    program = jax.jit(jax.grad(lambda params: forward.hidden(params, batch).sum())).lower(model.params).as_text()
    sizes = [np.prod(list(map(int, shape.split("x")))) for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", program))]
    assert max(sizes) == model.config.num_heads * attention.QUERIES_AT_ONCE * length


def test_a_classifier_gives_pytorchs_logits_for_pairs_and_keeps_its_head_in_an_export(folder, tmp_path):
    tuned = models.load(save_classifier(folder, tmp_path / "m", tiny.SENTENCES))
    assert tuned.has_trained_head and not tuned.has_lm_head
    models.save(tuned, tuned.params, tmp_path / "out")
    assert_classifies_as_pytorch(models.load(tmp_path / "out"), PAIRS, atol=3e-5)
    shapes = jax.tree.map(np.shape, classification.with_new_head(tuned, tuned.params, 3, seed=0))
    assert shapes == jax.tree.map(np.shape, tuned.params | tuned.trained_head.params)


@pytest.mark.parametrize("lora_rank", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_training_by_layer_gives_the_same_weights(lora_rank, model):
    recipe = Recipe(epochs=2, batch_size=4, learning_rate=1e-3, warmup_steps=0, weight_decay=0, lora_rank=lora_rank)
    plain = training.train(model, SHORT[:8], recipe)
    with tuning.using(Execution(remat=True)):
        by_layer = training.train(model, SHORT[:8], recipe)
    np.testing.assert_allclose(by_layer.losses, plain.losses, rtol=1e-5)
    part = vectors.path("*/query/kernel" if lora_rank else "encoder/relative_*")
    changes = [vectors.diff(run.params, model.params, part) for run in (plain, by_layer)]
    assert vectors.cosine(*changes) > 0.9999


@pytest.fixture
def pretrained(folder, tmp_path):
    """A checkpoint that is laid out like microsoft/deberta-v3-base."""

    def as_published(stored):
        renamed = {re.sub(r"cls.predictions.(transform.)?", "lm_predictions.lm_head.", k): v for k, v in stored.items()}
        tables = ("position_embeddings.weight", "position_embeddings._weight", "word_embeddings._weight")
        unused = ["mask_predictions.classifier.weight", *(f"deberta.embeddings.{table}" for table in tables)]
        return renamed | {name: np.ones((4, 32), np.float32) for name in unused}

    copy = rewritten(folder, tmp_path, as_published)
    change_config(copy, without=("architectures", "legacy"), pos_att_type="p2c|c2p")
    return copy


def test_a_pretrained_checkpoint_has_no_head_and_its_unused_tensors_are_exported(pretrained, model, tmp_path):
    bare = models.load(pretrained)
    assert not bare.has_lm_head and not bare.has_trained_head and bare.config == model.config
    tiny.assert_trees_close(bare.params, {"encoder": model.params["encoder"]}, atol=0)
    _, info = transformers.AutoModelForMaskedLM.from_pretrained(pretrained, output_loading_info=True)
    assert "cls.predictions.transform.dense.weight" in info["missing_keys"]
    models.save(bare, bare.params, tmp_path / "out")
    stored = (safetensors.numpy.load_file(one / "model.safetensors") for one in (pretrained, tmp_path / "out"))
    tiny.assert_trees_close(*stored, atol=0)


def test_the_pretrained_head_is_used_if_transformers_uses_it(pretrained, folder, tmp_path):
    change_config(pretrained, legacy=False)
    assert_matches_pytorch(models.load(pretrained), DEBERTA, pretrained, atol=2e-5)
    change_config(shutil.copytree(folder, tmp_path / "legacy"), legacy=False)
    assert not models.load(tmp_path / "legacy").has_lm_head


def test_an_unknown_tensor_is_an_error(folder, tmp_path):
    copy = rewritten(folder, tmp_path, lambda stored: stored | {"deberta.encoder.conv.conv.bias": np.ones(32, "f")})
    with pytest.raises(BiasVecError, match=r"unknown: deberta\.encoder\.conv"):
        models.load(copy)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *dict.fromkeys(("relative_attention", "position_biased_input", "share_att_key")).items(),
        *dict.fromkeys(("norm_rel_ebd", "position_buckets", "pos_att_type")).items(),
        *dict.fromkeys(("conv_kernel_size", "embedding_size", "attention_head_size", "pooler_hidden_size"), 3).items(),
        ("pos_att_type", ["c2p"]),
        ("position_buckets", 78),
    ],
)
def test_other_options_are_refused(key, value, folder, tmp_path):
    """A value of None leaves the key out, and transformers' default is then not DeBERTa-v3's value."""
    shutil.copy(folder / "config.json", tmp_path)
    change_config(tmp_path, without=[key], **{} if value is None else {key: value})
    with pytest.raises(Unsupported, match=f"{key} is .*, and only"):
        models.load(tmp_path)


@pytest.mark.parametrize(("family", "name"), [(DEBERTA, hub.SPM), ("camembert", hub.SENTENCEPIECE)])
def test_a_lone_sentencepiece_file_is_read_hashed_and_exported(family, name, tmp_path):
    saved = tiny.save(family, tmp_path / "full")
    folder = shutil.copytree(saved, tmp_path / "m", ignore=shutil.ignore_patterns("token*", "vocab*", "merges*"))
    specials = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    specials |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    with (folder / name).open("wb") as file:
        options = {"vocab_size": 200, "minloglevel": 2, "num_threads": 1} | (specials if family == DEBERTA else {})
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(SHORT), model_writer=file, **options)
    model = models.load(folder)
    assert list(tokenizer_hashes(model)) == [name]
    models.save(model, model.params, tmp_path / "out")
    exported = models.load(tmp_path / "out")
    assert exported.identity == model.identity
    pieces = sentencepiece.SentencePieceProcessor(str(folder / name)).encode(SHORT[0], out_type=str)
    assert exported.tokenizer.pieces(SHORT[0]) == [exported.tokenizer.vocabulary[piece] for piece in pieces]
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(*SHORT[:2])
    assert exported.tokenizer.encode([tuple(SHORT[:2])]).tolist() == [tuple(expected)]


def test_an_spm_model_beside_another_vocabulary_leaves_the_identity_as_it_was(model, folder, tmp_path):
    (shutil.copytree(folder, tmp_path / "m") / hub.SPM).write_bytes(b"unread")
    assert models.load(tmp_path / "m").identity == model.identity


@pytest.mark.slow
def test_a_real_classifier_gives_pytorchs_logits_and_the_pipelines_answers(tmp_path):
    model = tiny.download("cross-encoder/nli-deberta-v3-xsmall")
    assert_classifies_as_pytorch(model, [*PAIRS, (LONG, SHORT[0])], atol=1e-3)  # The last is cut at 512 tokens.
    pairs = pandas.DataFrame([*PAIRS, ("A man is eating pizza.", "A man eats.")], columns=["text", "text_pair"])
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    ours = scores(model._folder, tmp_path / "pairs.csv")[0].outputs
    expected = answers(model._folder, pairs.to_dict("records"))
    assert ours["prediction"] == expected.label.tolist() and ours["prediction"][-1] == "entailment"
    np.testing.assert_allclose(ours["probability"], expected.score, atol=1e-4)
