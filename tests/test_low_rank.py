"""Low-rank vectors, held to NumPy's dense arithmetic and to peft."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers

from biasvec_jax import models, training, vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.models import saving
from biasvec_jax.settings import FineTuning, Recipe
from biasvec_jax.storage import tensors
from biasvec_jax.storage.deferred import LowRank
from biasvec_jax.training import low_rank
from biasvec_jax.vectors import storage, summary


def random_vector(model, seed, rank=2):
    generator = np.random.default_rng(seed)
    factors = low_rank.initial_factors(model.params, rank, seed)
    factors["up"] = jax.tree.map(lambda up: 0.1 * generator.normal(size=up.shape).astype("f"), factors["up"])
    tree = low_rank.as_vector(model.params, factors)
    tree = jax.tree.map(lambda leaf: leaf if isinstance(leaf, LowRank) else np.asarray(leaf), tree)
    return vectors.Vector(tree, model.name, model.fingerprint)


def ranks(tree):
    return {leaf.rank for leaf in jax.tree.leaves(tensors.plain(tree)) if isinstance(leaf, LowRank)}


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tensors.plain(tree))])


def logits(model, tokenizer):
    with torch.no_grad():
        return model(**tokenizer(tiny.SENTENCES[0], return_tensors="pt")).logits.numpy()


@pytest.mark.slow
def test_it_scales_combines_and_applies_as_its_product_does(bert):
    a, b = random_vector(bert, 0), random_vector(bert, 1)
    x, y = flat(a), flat(b)
    for result, expected, rank in [
        (vectors.scale(a, -3), -3 * x, {2}),
        (vectors.mean([a, b]), (x + y) / 2, {4}),
        (vectors.diff(a, b), x - y, {4}),
        (vectors.apply(bert.params, a, 2.5), flat(bert.params) - 2.5 * x, set()),
        (vectors.consensus([a, b]), np.where(x * y > 0, (x + y) / 2, 0), set()),
        (jax.tree.map(lambda leaf: -2 * leaf, a), -2 * x, set()),
        (jax.tree.map(lambda leaf: -2 * leaf, a.tree), -2 * x, {2}),
        (jax.jit(lambda vector: vectors.scale(vector, 2))(a), 2 * x, set()),
    ]:
        np.testing.assert_allclose(flat(result), expected, atol=1e-6)
        assert ranks(result) == rank
    dense = [tensors.dense(a), tensors.dense(b)]
    for rule in (vectors.ties, vectors.dare, vectors.orthogonal):
        np.testing.assert_allclose(flat(rule([a, b])), flat(rule(dense)), atol=1e-6)
    assert vectors.dot(a, b) == pytest.approx(x @ y, abs=1e-4)
    assert summary.summarise(a.tree) == summary.summarise(dense[0])

    noise = vectors.random_like(a, seed=0)
    assert (ranks(noise), vectors.norm(noise)) == ({2}, pytest.approx(np.linalg.norm(x), rel=1e-4))
    assert abs(vectors.cosine(noise, a)) < 0.1


def test_its_file_holds_only_the_factors(bert, tmp_path):
    vector = random_vector(bert, 0)
    vector.save(tmp_path / "v")
    assert sum(tensor.nbytes for tensor in tensors.read(tmp_path / "v")[0].values()) == low_rank.vector_size(
        bert.params, 2
    )
    loaded = vectors.Vector.load(tmp_path / "v")
    assert ranks(loaded) == {2}
    np.testing.assert_array_equal(flat(loaded), flat(vector))


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(one, marks=pytest.mark.slow) for one in ("bert", "albert", "gpt2"))]
)
def test_peft_loads_an_adapter_to_the_logits_of_the_whole_export(family, cli, loaded, folders, tmp_path):
    random_vector(loaded[family], 0).save(tmp_path / "v")
    flags = {"model": folders[family], "vector": tmp_path / "v", "lambda_": 2, "collapse_check": False}
    cli("apply", **flags, out=tmp_path / "whole")
    cli("apply", **flags, out=tmp_path / "adapter", adapter=True)
    assert "library_name: peft" in (tmp_path / "adapter/README.md").read_text()
    base, tokenizer = tiny.torch_model(family, folders[family])
    before, expected = logits(base, tokenizer), logits(*tiny.torch_model(family, tmp_path / "whole"))
    assert np.abs(before - expected).max() > 0.1
    np.testing.assert_allclose(
        logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), tokenizer), expected, atol=1e-4
    )


def peft_adapter(family, folder, out, **options):
    base, tokenizer = tiny.torch_model(family, folder)
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=12, init_lora_weights=False, **options)).eval()
    wrapped.save_pretrained(out)
    return logits(wrapped, tokenizer)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
        ("gpt2", {"fan_in_fan_out": True, "use_rslora": True}),
    ],
)
def test_pefts_adapter_is_read_as_a_vector(family, options, cli, folders, tmp_path):
    expected = peft_adapter(family, folders[family], tmp_path / "adapter", **options)
    cli("vector", model=folders[family], tuned=tmp_path / "adapter", out=tmp_path / "v")
    assert vectors.Vector.load(tmp_path / "adapter").fingerprint == vectors.Vector.load(tmp_path / "v").fingerprint
    cli("apply", model=folders[family], vector=tmp_path / "v", lambda_=-1, out=tmp_path / "out", collapse_check=False)
    np.testing.assert_allclose(logits(*tiny.torch_model(family, tmp_path / "out")), expected, atol=1e-4)


def test_an_adapter_that_is_more_than_lora_is_refused(cli, folders, tmp_path):
    flags = {"model": folders["llama"], "out": tmp_path / "v"}
    peft_adapter("llama", folders["llama"], tmp_path / "dora", use_dora=True)
    assert "use_dora is True" in cli.error("vector", **flags, tuned=tmp_path / "dora")
    peft_adapter("llama", folders["llama"], tmp_path / "head", modules_to_save=["lm_head"])
    assert "lm_head.weight" in cli.error("vector", **flags, tuned=tmp_path / "head")
    assert "not just LoRA" in cli.error("vector", **flags | {"model": folders["gpt2"]}, tuned=tmp_path / "head")
    shutil.copytree(folders["llama"], tmp_path / "head", dirs_exist_ok=True)
    assert "PEFT adapter" in cli.error("vector", **flags, tuned=tmp_path / "head")
    assert not (tmp_path / "v").exists()


def test_what_an_adapter_cannot_hold_is_refused(bert, cli, folders, tmp_path):
    with pytest.raises(BiasVecError, match="dense at"):
        saving.save_adapter(bert, tensors.dense(random_vector(bert, 0)), tmp_path / "a")
    random_vector(bert, 0).save(tmp_path / "v")
    flags = {"model": folders["bert"], "vector": tmp_path / "v", "out": tmp_path / "a", "collapse_check": False}
    assert "whole model" in cli.error("apply", **flags, adapter=True, merge="slerp")
    with pytest.raises(BiasVecError, match="no low-rank form"):
        FineTuning(recipe=Recipe(lora_rank=2))


def test_training_takes_pefts_steps(loaded, folders, tmp_path):
    model, texts = loaded["llama"], tiny.SENTENCES
    recipe = Recipe(epochs=3, batch_size=4, learning_rate=1e-2, warmup_steps=0, lora_rank=2)
    trained = training.train(model, texts, recipe, dropout=(0, 0))

    start = low_rank.as_vector(model.params, low_rank.initial_factors(model.params, 2, seed=0))
    saving.save_adapter(model, start, tmp_path / "start")
    base, tokenizer = tiny.torch_model("llama", folders["llama"])
    reference = peft.PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True).eval()
    factors = [parameter for parameter in reference.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(factors, lr=1e-2, weight_decay=0.01), []
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 3)
    encoded = [torch.tensor([tokenizer.encode(text)]) for text in texts]
    for _ in range(3):
        total = sum(reference(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in encoded)
        loss = total / sum(ids.numel() - 1 for ids in encoded)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        losses.append(loss.item())
    np.testing.assert_allclose(trained.losses, losses, rtol=1e-4)
    reference.save_pretrained(tmp_path / "end")
    theirs = storage.of_adapter(model, tmp_path / "end")
    assert vectors.norm(vectors.diff(trained.low_rank, theirs)) < 1e-2 * vectors.norm(theirs)
    tiny.assert_trees_close(trained.params, vectors.apply(model.params, theirs, -1), atol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_low_rank_grid_is_a_variant_and_exports_what_train_does(cli, folders, tmp_path):
    flags = {"models": folders["llama"], "workdir": tmp_path / "w", "lambdas": 2, "tests": "demo", **tiny.QUICK}
    cli("run", **flags)
    rows = cli.rows("run", **flags, lora_rank=2, methods="bias_vector,contrast,random")
    assert {row["variant"] for row in rows if row["method"] == "bias_vector"} == {"lora_rank=full", "lora_rank=2"}
    cell = {"workdir": tmp_path / "w", "variant": "lora_rank=2", "adapter": True}
    cli("apply", **cell, method="contrast", out=tmp_path / "contrast")
    assert json.loads((tmp_path / "contrast/adapter_config.json").read_text())["r"] == 4

    cli("apply", **cell, method="bias_vector", out=tmp_path / "edit")
    cli("train", model=folders["llama"], out=tmp_path / "trained", lora_rank=2, **tiny.QUICK)
    edit, trained = (vectors.Vector.load(tmp_path / name) for name in ("edit", "trained"))
    np.testing.assert_allclose(flat(edit), -2 * flat(trained), atol=1e-6)
    scored = cli.rows("eval", model=folders["llama"], vector=tmp_path / "trained", lambdas=2, tests="demo")
    in_grid = [row for row in rows if row["variant"] == "lora_rank=2" and row["method"] == "bias_vector"]
    assert sorted(row["value"] for row in scored if row["method"] != "base") == pytest.approx(
        sorted(row["value"] for row in in_grid), abs=1e-5
    )


def test_a_low_rank_vector_of_nothing_is_refused(cli, bert, folders, tmp_path):
    saving.save_adapter(bert, random_vector(bert, 0), tmp_path / "a")
    assert "has norm 0" in cli.error(
        "vector", model=folders["bert"], tuned=tmp_path / "a", kinds="bias", out=tmp_path / "v"
    )
    grid = {"models": folders["bert"], "workdir": tmp_path / "w", "tests": "demo", **tiny.QUICK}
    assert "keeps none of them" in cli.error("run", **grid, lora_rank=2, kinds="embedding")


def test_an_adapter_is_read_for_the_model_that_is_given(cli, bert, folders, tmp_path):
    saving.save_adapter(bert, random_vector(bert, 0), tmp_path / "a")
    config = tmp_path / "a/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/moved/away"}))
    cli("apply", model=folders["bert"], vector=tmp_path / "a", out=tmp_path / "out", collapse_check=False)
    assert "says that it was trained on /moved/away" in cli.log


def test_a_decoder_without_its_head_gets_an_adapter_that_loads(tmp_path):
    folder = tiny.save("qwen3", tmp_path / "m", transformers.AutoModel, tie_word_embeddings=True)
    model = models.load(folder)
    vector = random_vector(model, 0)
    saving.save_adapter(model, vector, tmp_path / "a")
    merged = peft.PeftModel.from_pretrained(
        transformers.AutoModel.from_pretrained(folder), tmp_path / "a"
    ).merge_and_unload()
    expected = vectors.apply(model.params, vector, -1)["encoder"]["layer_0"]["mlp"]["up"]["kernel"]
    np.testing.assert_allclose(merged.layers[0].mlp.up_proj.weight.detach().T, expected, atol=1e-6)
