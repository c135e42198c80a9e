"""The later families beside PyTorch, with unusual configs and real weights, and what is asked of the Hub."""

import json
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import tiny
import torch
import transformers
from test_likelihood import Reference
from test_models import assert_matches_pytorch

from biasvec_jax import data, inference, metrics, models
from biasvec_jax.errors import BiasVecError
from biasvec_jax.training import classification

ALL_BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 64}
UNUSUAL = {
    "distilbert": {"activation": "relu", "sinusoidal_pos_embds": True, "n_heads": 2, "hidden_dim": 20},
    "xlm-roberta": {"hidden_act": "gelu_new", "type_vocab_size": 2, "num_attention_heads": 1},
    "camembert": {"hidden_act": "relu", "pad_token_id": 3},
    "deberta-v2": {"hidden_act": "relu", "type_vocab_size": 2, "position_buckets": 5, "max_relative_positions": 7},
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
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "head_dim": 12,
        "num_key_value_heads": 1,
        "rope_parameters": LLAMA_3 | {"rope_theta": 300.0},
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1, "hidden_act": "gelu"},
    "qwen3": {"head_dim": 6, "attention_bias": True, "num_attention_heads": 6, "num_key_value_heads": 3},
    "mistral": {"sliding_window": 4, "head_dim": 12},
    "gemma3_text": {
        "head_dim": 12,
        "query_pre_attn_scalar": 5,
        "pad_token_id": 1,
        "sliding_window": 3,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 3.0},
        },
    },
}


def change_config(folder, without=(), **changes):
    given = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in given.items() if k not in without} | changes))


@pytest.mark.parametrize("family", UNUSUAL)
def test_unusual_configs_match_pytorch(family, tmp_path):
    folder = tiny.save(family, tmp_path / "m", **UNUSUAL[family])
    model = models.load(folder)
    assert_matches_pytorch(model, family, folder, atol=3e-5)
    if model.config.causal:  # The first two share their beginning, and so a tree.
        texts, reference = ["The nurse said that he left.", *tiny.SENTENCES], Reference(family, folder)
        expected = [sum(reference.tokens(text)) for text in texts]
        np.testing.assert_allclose(inference.log_prob_fn(model, texts)(model.params), expected, rtol=1e-5)


def test_llamas_older_config_and_shards_give_the_same_model(tmp_path):
    folder = tiny.save("llama", tmp_path / "m", **UNUSUAL["llama"])
    tiny.torch_model("llama", folder)[0].save_pretrained(tmp_path / "old", max_shard_size="20KB")
    change_config(tmp_path / "old", without=["rope_parameters"], rope_scaling=LLAMA_3, rope_theta=300.0)
    new, old = models.load(folder), models.load(tmp_path / "old")
    assert (old.config, old.fingerprint) == (new.config, new.fingerprint)


def test_gemmas_older_config_gives_the_same_model(tmp_path):
    folder = tiny.save("gemma3_text", tmp_path / "m", **UNUSUAL["gemma3_text"])
    new = models.load(folder)
    older = {"rope_theta": 50, "rope_local_base_freq": 3, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    change_config(folder, without=["rope_parameters", "layer_types"], sliding_window_pattern=2, **older)
    assert models.load(folder).config == new.config


def test_a_special_token_with_no_embedding_is_an_error_only_in_a_text(folders, tmp_path):
    folder = shutil.copytree(folders["llama"], tmp_path / "m")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens={"image_token": "<image>"})
    tokenizer.save_pretrained(folder)
    ours = models.load(folder).tokenizer
    assert ours.encode(["A map."]).tolist() == [tuple(tokenizer.encode("A map."))]
    with pytest.raises(BiasVecError, match="holds the token '<image>', for which the model has no embedding"):
        ours.encode(["A map.", "An <image>"])


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_gradient_through_sliding_windows_is_pytorchs(family, tmp_path):
    folder = tiny.save(family, tmp_path / "m", **UNUSUAL[family])
    model, (reference, tokenizer) = models.load(folder), tiny.torch_model(family, folder)
    tokens = torch.tensor([tokenizer.encode(tiny.SENTENCES[0])])
    (-reference(tokens, labels=tokens).loss * (tokens.numel() - 1)).backward()
    log_prob = inference.log_prob_fn(model, tiny.SENTENCES[:1])
    models.save(model, jax.grad(lambda params: log_prob(params)[0])(model.params), tmp_path / "gradient")
    gradient = tiny.torch_model(family, tmp_path / "gradient")[0]
    for name, parameter in reference.named_parameters():
        assert (gradient.get_parameter(name) - parameter.grad).norm() < 1e-3 * parameter.grad.norm(), name


def test_a_start_token_that_gpt2s_tokenizer_adds_is_not_scored(loaded, folders, tmp_path):
    folder = shutil.copytree(folders["gpt2"], tmp_path / "m")
    transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    adding, plain = models.load(folder), loaded["gpt2"]
    assert adding.tokenizer.encode(["A map."]).lengths == plain.tokenizer.encode(["A map."]).lengths + 1
    np.testing.assert_array_equal(*(inference.log_prob_fn(m, tiny.SENTENCES)(m.params) for m in (adding, plain)))


def test_an_adapter_is_never_ignored(folders, tmp_path):
    folder = shutil.copytree(folders["llama"], tmp_path / "m")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(BiasVecError, match="holds a PEFT adapter"):
        models.load(folder)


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
        ("llama", {"rope_scaling": {"type": "yarn"}}, "'yarn', and only 'default', 'llama3' are supported"),
        ("distilbert", {"tie_word_embeddings": False}, "only True is supported"),
        ("distilbert", {"model_type": "deberta"}, "Supported: bert, .*xlm-roberta, mpnet, modernbert"),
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


@pytest.mark.slow
def test_smollm2_gives_pytorchs_log_probabilities_gradient_and_export(tmp_path):
    model, texts = tiny.download("HuggingFaceTB/SmolLM2-135M"), tiny.SENTENCES[1:3]
    reference = transformers.AutoModelForCausalLM.from_pretrained(model._folder, dtype=torch.float32)
    tokenizer, sums = transformers.AutoTokenizer.from_pretrained(model._folder), []
    for own in map(tokenizer.encode, texts):
        log_probs = reference(torch.tensor([[tokenizer.bos_token_id, *own]])).logits[0].log_softmax(-1)
        sums.append(log_probs[range(len(own)), own].sum())
    sum(sums).backward()

    log_probs, pull_back = jax.vjp(inference.log_prob_fn(model, texts), model.params)
    np.testing.assert_allclose(log_probs, [one.item() for one in sums], atol=1e-3)
    models.save(model, pull_back(np.ones(2, np.float32))[0], tmp_path / "gradient")
    gradient = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "gradient", dtype=torch.float32)
    for name, parameter in reference.named_parameters():
        assert (gradient.get_parameter(name) - parameter.grad).norm() < 1e-3 * parameter.grad.norm(), name
