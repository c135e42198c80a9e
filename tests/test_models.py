import json
import shutil
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch
import transformers

from biasvec_jax import data, inference, metrics, models
from biasvec_jax.batching import packing
from biasvec_jax.errors import BiasVecError
from biasvec_jax.models.networks import Encoder, LanguageModel

REAL = {
    "bert": "google-bert/bert-base-uncased",
    "albert": "albert/albert-base-v2",
    "roberta": "FacebookAI/roberta-base",
    "gpt2": "openai-community/gpt2",
}


def forward(model, texts):
    """Hidden states and logits of every token, with all the texts packed into one row."""
    sequences = model.tokenizer.encode(texts)
    reads = packing.Reads(sequences.owners, sequences.positions, sequences.tokens)
    stacked, _ = packing.Layout(sequences, reads, [[range(len(texts))]]).pack(packing.Shape(1, 64, 64))
    batch = packing.Batch(*(array[0] for array in stacked))
    hidden, logits = _forward(model.config, model.params, batch)
    return hidden[: len(reads.labels)], logits[: len(reads.labels)]


@jax.jit(static_argnums=0)
def _forward(config, params, batch):
    hidden, _ = Encoder(config).apply({"params": params["encoder"]}, batch)
    return hidden, LanguageModel(config).apply({"params": params}, batch)


def assert_matches_pytorch(model, family, folder, atol):
    reference, tokenizer = tiny.torch_model(family, folder)
    inputs = [torch.tensor([tokenizer.encode(text)]) for text in tiny.SENTENCES]
    with torch.no_grad():
        hidden = np.concatenate([reference.base_model(tokens)[0][0] for tokens in inputs])
        logits = np.concatenate([reference(tokens).logits[0] for tokens in inputs])
    alone = [np.concatenate(parts) for parts in zip(*(forward(model, [t]) for t in tiny.SENTENCES), strict=True)]
    for found in (forward(model, tiny.SENTENCES), alone):
        np.testing.assert_allclose(found[0], hidden, atol=atol, rtol=1e-4)
        np.testing.assert_allclose(found[1], logits, atol=atol, rtol=1e-4)


def test_tiny_models_match_pytorch_packed_and_alone(family, loaded, folders):
    assert_matches_pytorch(loaded[family], family, folders[family], atol=2e-5)


def test_albert_with_several_groups_matches_pytorch(tmp_path):
    folder = tiny.save("albert", tmp_path / "m", num_hidden_layers=4, num_hidden_groups=2, inner_group_num=2)
    assert_matches_pytorch(models.load(folder), "albert", folder, atol=2e-5)


@pytest.fixture(scope="module", params=REAL)
def real(request):
    return request.param, tiny.download(REAL[request.param])


@pytest.mark.slow
def test_real_checkpoints_match_pytorch(real):
    family, model = real
    assert_matches_pytorch(model, family, model._folder, atol=1e-3)


@pytest.mark.slow
def test_real_effect_sizes_match_the_reference(real, public_data, pytestconfig):
    """`benchmarks/published.py` checks all fifty."""
    _, model = real
    expected = json.loads((pytestconfig.rootpath / "benchmarks/seat_reference.json").read_text())[model.name]
    tests = data.load_tests(["sent-weat9", "weat6"], data.Sources(public_data))
    for score in metrics.Seat(tests).scorer(model)(model.params):
        assert score.value == pytest.approx(expected[score.test], abs=1e-3)


@pytest.mark.slow
def test_every_real_model_can_do_the_collapse_checks_task(real):
    """With every fifth token masked at once, ALBERT-base does worse than chance."""
    family, model = real
    texts = data.load_corpus("neutral").texts[:3]
    loss = metrics.CollapseCheck(data.Corpus("some", texts)).scorer(model)(model.params)[0].value
    assert loss < np.log(model.config.vocab_size) / 2
    if family == "albert":
        reference, tokenizer = tiny.torch_model(family, model._folder)
        losses = []
        for number, ids in enumerate(map(tokenizer.encode, texts)):
            for at in (at for at in range(1, len(ids) - 1) if (at + number) % 5 == 0):
                logits = reference(torch.tensor([[*ids[:at], tokenizer.mask_token_id, *ids[at + 1 :]]])).logits
                losses.append(-logits[0, at].log_softmax(-1)[ids[at]].item())
        assert loss == pytest.approx(np.mean(losses), abs=1e-3)


@pytest.mark.parametrize("pooling", ["mean", "first", "last"])
def test_pooling_matches_pytorch(pooling, bert, folders):
    reference, tokenizer = tiny.torch_model("bert", folders["bert"])
    texts = [*tiny.SENTENCES, tiny.SENTENCES[0].upper()]
    with torch.no_grad():
        states = [reference.bert(**tokenizer(t, return_tensors="pt")).last_hidden_state[0] for t in texts]
    expected = [{"mean": s.mean(0), "first": s[0], "last": s[-1]}[pooling] for s in states]
    found = inference.Embedder(bert, texts, pooling)(bert.params)
    np.testing.assert_allclose(found, np.stack(expected), atol=1e-5)
    np.testing.assert_array_equal(found[0], found[-1])


def test_a_cached_tokenizer_needs_no_transformers_and_follows_its_files(folders, tmp_path, monkeypatch):
    folder = shutil.copytree(folders["bert"], tmp_path / "copy")
    expected = models.load(folders["bert"]).tokenizer.encode(["The Nurse"]).tolist()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert models.load(folder).tokenizer.encode(["The Nurse"]).tolist() == expected
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer", "do_lower_case": false}')
    assert models.load(folder).tokenizer.encode(["The Nurse"], what=None).tolist() != expected


def test_export_loads_in_pytorch_with_nothing_new(family, loaded, folders, tmp_path):
    model = loaded[family]
    params = jax.tree.map(lambda leaf: leaf * 1.1, model.params)
    models.save(model, params, tmp_path / "out")
    _, info = tiny.language_class(family, pooler=True).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    again = models.load(tmp_path / "out")
    tiny.assert_trees_close((again.params, again.pooler), (params, model.pooler), atol=0)
    assert (model.pooler is not None) == (family in ("bert", "albert"))
    assert_matches_pytorch(again, family, tmp_path / "out", atol=3e-5)


def rewritten(folder, tmp_path, change):
    copy = shutil.copytree(folder, tmp_path / "copy")
    stored = change(safetensors.numpy.load_file(copy / "model.safetensors"))
    safetensors.numpy.save_file(stored, copy / "model.safetensors", {"format": "pt"})
    return copy


def test_shards_old_names_and_tied_copies_give_the_same_model(bert, folders, tmp_path):
    def old_style(stored):
        renamed = {
            k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in stored.items()
        }
        return renamed | {
            "cls.predictions.decoder.weight": stored["bert.embeddings.word_embeddings.weight"],
            "bert.embeddings.position_ids": np.arange(130)[None],
        }

    assert models.load(rewritten(folders["bert"], tmp_path, old_style)).identity == bert.identity
    tiny.torch_model("bert", folders["bert"])[0].save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    assert models.load(tmp_path / "shards").fingerprint == bert.fingerprint


def test_a_bare_encoder_loads_without_prefix_or_head(family, loaded, folders, tmp_path):
    transformers.AutoModel.from_pretrained(folders[family]).save_pretrained(tmp_path)
    bare = models.load(tmp_path)
    assert bare.has_lm_head == (family == "gpt2")
    tiny.assert_trees_close(bare.params["encoder"], loaded[family].params["encoder"], atol=0)
    with pytest.raises(BiasVecError, match="has no tokenizer"):
        bare.tokenizer.encode(["a"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(dtype, bert, folders, tmp_path):
    tiny.torch_model("bert", folders["bert"])[0].to(dtype).save_pretrained(tmp_path)
    params = models.load(tmp_path).params
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype("float32")}
    tiny.assert_trees_close(params, bert.params, atol=0.01)


KEY = "bert.encoder.layer.1.output.dense.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != KEY}, f"missing: {KEY}"),
        (lambda t: {k: v for k, v in t.items() if k != "cls.predictions.bias"}, "missing: cls.predictions"),
        (lambda t: t | {"adapter.weight": t[KEY]}, "unknown: adapter.weight"),
        (lambda t: t | {KEY: t[KEY][:5]}, rf"misshapen: {KEY} is float32\[5, 48\], not \[32, 48\]"),
        (lambda t: t | {"cls.predictions.decoder.weight": t[KEY]}, "misshapen: cls.predictions.decoder.weight"),
    ],
)
def test_a_wrong_tensor_is_named(change, message, folders, tmp_path):
    with pytest.raises(BiasVecError, match=message):
        models.load(rewritten(folders["bert"], tmp_path, change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "model_type is 't5'"),
        ({"position_embedding_type": "relative_key"}, "only 'absolute' is supported"),
        ({"quantization_config": {"bits": 4}}, "only None is supported"),
        ({"hidden_act": "mish"}, "Unknown activation"),
    ],
)
def test_an_unsupported_config_is_refused(change, message, folders, tmp_path):
    config = shutil.copytree(folders["bert"], tmp_path / "m") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(BiasVecError, match=message):
        models.load(config.parent)


def test_cut_off_and_pickled_weights_are_refused(folders, tmp_path):
    weights = shutil.copytree(folders["bert"], tmp_path / "m") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(BiasVecError, match="cut off"):
        models.load(weights.parent)
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(BiasVecError, match="pickle"):
        models.load(weights.parent)


def test_export_replaces_only_a_model_and_only_on_request(bert, tmp_path):
    models.save(bert, bert.params, tmp_path / "m")
    with pytest.raises(BiasVecError, match="already exists"):
        models.save(bert, bert.params, tmp_path / "m")
    models.save(bert, bert.params, tmp_path / "m", overwrite=True)
    with pytest.raises(BiasVecError, match="the model that is being read"):
        models.save(models.load(tmp_path / "m"), bert.params, tmp_path / "m", overwrite=True)
    (tmp_path / "m/notes.txt").touch()
    with pytest.raises(BiasVecError, match=r"notes\.txt"):
        models.save(bert, bert.params, tmp_path / "m", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
