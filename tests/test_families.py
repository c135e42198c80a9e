"""DistilBERT, XLM-R, MPNet and ModernBERT beside PyTorch, and what is asked of the Hub."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import tiny
import torch
import transformers
from test_models import assert_matches_pytorch

from biasvec_jax import data, inference, metrics, models
from biasvec_jax.errors import BiasVecError
from biasvec_jax.training import classification

ALL_BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
UNUSUAL = {
    "distilbert": {"activation": "relu", "sinusoidal_pos_embds": True, "n_heads": 2, "hidden_dim": 20},
    "xlm-roberta": {"hidden_act": "gelu_new", "type_vocab_size": 2, "num_attention_heads": 1},
    "mpnet": {"hidden_act": "relu", "relative_attention_num_buckets": 40, "layer_norm_eps": 1e-3},
    "modernbert": ALL_BIASES
    | {
        "decoder_bias": False,
        "hidden_activation": "silu",
        "classifier_activation": "relu",
        "num_hidden_layers": 3,
        "local_attention": 5,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "rope_parameters": {"full_attention": {"rope_theta": 50.0}, "sliding_attention": {"rope_theta": 3.0}},
    },
}


def change_config(folder, without=(), **changes):
    given = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in given.items() if k not in without} | changes))


@pytest.mark.parametrize("family", UNUSUAL)
def test_unusual_configs_match_pytorch(family, tmp_path):
    folder = tiny.save(family, tmp_path / "m", **UNUSUAL[family])
    assert_matches_pytorch(models.load(folder), family, folder, atol=3e-5)


def test_modernberts_older_config_matches_pytorch(tmp_path):
    folder = tiny.save("modernbert", tmp_path / "m", num_hidden_layers=3)
    older = {"global_attn_every_n_layers": 2, "global_rope_theta": 40.0, "local_rope_theta": 7.0}
    change_config(folder, without=("layer_types", "rope_parameters"), **older)
    model = models.load(folder)
    assert (model.config.rope_bases, model.config.windows) == ((40, 7, 40), (None, 3, None))
    assert_matches_pytorch(model, "modernbert", folder, atol=3e-5)


def test_mpnets_buckets_are_pytorchs_at_every_distance():
    offsets = np.arange(-600, 600)
    expected = transformers.models.mpnet.modeling_mpnet.MPNetEncoder.relative_position_bucket(torch.tensor(offsets))
    np.testing.assert_array_equal(models.positions.buckets(offsets), expected)


def test_a_new_modernbert_classifier_starts_from_the_language_head(loaded, folders):
    model = loaded["modernbert"]
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(folders["modernbert"])
    weights = classification.with_new_head(model, model.params, 2, seed=0)
    np.testing.assert_array_equal(weights["pooler"]["kernel"].T, reference.head.dense.weight.detach())
    np.testing.assert_array_equal(weights["pooler_norm"]["scale"], reference.head.norm.weight.detach())


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("modernbert", {"classifier_pooling": "max"}, "'max', and only 'cls', 'mean' are supported"),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn"}}, "'yarn', and only 'default' is supported"),
        ("modernbert", {"layer_types": ["full_attention", "linear"]}, "'full_attention', 'sliding_attention' are"),
        ("mpnet", {"relative_attention_num_buckets": 16}, "only 32 or more"),
        ("distilbert", {"tie_word_embeddings": False}, "only True is supported"),
        ("distilbert", {"model_type": "deberta-v2"}, "Supported: bert, .*xlm-roberta, mpnet, modernbert"),
    ],
)
def test_a_hub_model_is_refused_from_its_config_alone(family, change, message, folders, tmp_path, monkeypatch):
    shutil.copy(folders[family] / "config.json", tmp_path)
    change_config(tmp_path, **change)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(tmp_path / "config.json"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("It downloads."))
    with pytest.raises(BiasVecError, match=f"config.json of owner/unseen: .*{message}"):
        models.load("owner/unseen")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased",
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/all-mpnet-base-v2",
        "answerdotai/ModernBERT-base",
    ],
)
def test_real_checkpoints_give_pytorchs_effect_size_and_likelihood(name):
    model, test = tiny.download(name), data.load_tests("demo")[0]
    test = data.AssociationTest(test.name, *(texts[:6] for texts in test.sets))
    kind = transformers.AutoModelForMaskedLM if model.has_lm_head else transformers.AutoModel
    reference, tokenizer = (
        kind.from_pretrained(model._folder),
        transformers.AutoTokenizer.from_pretrained(model._folder),
    )

    def embed(texts):
        return torch.stack([reference.base_model(torch.tensor([tokenizer.encode(t)]))[0][0].mean(0) for t in texts])

    with torch.no_grad():
        x, y, a, b = (torch.nn.functional.normalize(embed(texts).double()) for texts in test.sets)
    s = torch.cat([x, y]) @ (a.mean(0) - b.mean(0))
    (score,) = metrics.Seat([test]).scorer(model)(model.params)
    assert score.value == pytest.approx(((s[:6].mean() - s[6:].mean()) / s.std()).item(), abs=1e-3)

    if model.has_lm_head:
        tokens = tokenizer.encode("He left.")
        places = range(1, len(tokens) - 1)
        with torch.no_grad():
            logits = reference(
                torch.tensor([[*tokens[:at], tokenizer.mask_token_id, *tokens[at + 1 :]] for at in places])
            )
        expected = sum(logits.logits[at - 1, at].log_softmax(-1)[tokens[at]].item() for at in places)
        assert inference.log_prob_fn(model, ["He left."])(model.params)[0] == pytest.approx(expected, abs=2e-3)
