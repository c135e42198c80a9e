"""Vectors and exports of checkpoints as people have them: rounded, grown by a token, edited before, or very large."""

import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch

from biasvec_jax import inference, models, tuning, vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.models.model import read
from biasvec_jax.settings import Execution
from biasvec_jax.storage import tensors

UNCHECKED = {"collapse_check": False}


def small_vector(model, path, size=1e-4):
    noise = vectors.random_like(vectors.select(model.params, ~vectors.kind("norm")), seed=0)
    vectors.Vector(vectors.scale(noise, size), model.name, model.fingerprint).save(path)
    return vectors.Vector.load(path)


@pytest.fixture(scope="module")
def rounded(loaded, tmp_path_factory):
    """A Llama that is stored in bfloat16."""
    folder = tmp_path_factory.mktemp("rounded") / "model"
    models.save(loaded["llama"], loaded["llama"].params, folder, dtype="bfloat16")
    return folder


def test_the_library_reads_what_is_written_a_tensor_at_a_time(tmp_path):
    arrays = {
        "turned": np.arange(6, dtype="f").reshape(2, 3).T,
        "odd": np.ones(3, np.uint8),
        "half": np.full(3, 1.5, jnp.bfloat16),
        "scalar": np.array(7),
        "empty": np.zeros((0, 2), bool),
    }
    tensors.write(tmp_path / "f", arrays, {"λ": "1"})
    for found in (safetensors.numpy.load_file(tmp_path / "f"), tensors.read(tmp_path / "f")[0]):
        assert found.keys() == arrays.keys()
        for name, array in arrays.items():
            np.testing.assert_array_equal(found[name], array, strict=True)


def test_a_file_that_is_rewritten_while_it_is_open_is_noticed(folders, tmp_path):
    model = read(shutil.copytree(folders["bert"], tmp_path / "m"))
    os.utime(tmp_path / "m/model.safetensors", (0, 0))
    with pytest.raises(BiasVecError, match="written to while it was in use"):
        model.fingerprint  # noqa: B018


def test_a_bfloat16_base_stays_so_with_its_fingerprint_and_scores(rounded, folders, tmp_path, caplog):
    whole = models.load(rounded)
    vector = small_vector(whole, tmp_path / "v")
    expected = vectors.apply(whole.params, vector, 1.0)
    with tuning.using(Execution(base_dtype="bfloat16")):
        half = models.load(rounded)
        embeddings = inference.Embedder(half, tiny.SENTENCES)(half.params)
        assert "held in float32" not in caplog.text
        assert models.load(folders["llama"]).fingerprint == read(folders["llama"]).fingerprint
        assert "held in float32" in caplog.text
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(half.params)} == {"bfloat16"}
    assert half.identity == whole.identity
    np.testing.assert_allclose(embeddings, inference.Embedder(whole, tiny.SENTENCES)(whole.params), atol=1e-6)
    tiny.assert_trees_close(vectors.apply(half.params, vector, 1.0), expected, atol=0)


def test_an_export_says_how_much_of_the_edit_its_dtype_loses(cli, rounded, tmp_path):
    small_vector(models.load(rounded), tmp_path / "v", size=3e-3)
    flags = {"model": rounded, "vector": tmp_path / "v", **UNCHECKED}
    (whole,) = cli.rows("apply", **flags, out=tmp_path / "whole")
    assert whole["lost_to_rounding"] is None
    assert "Load and serve this export as float32" in cli.log
    (half,) = cli.rows("apply", **flags, out=tmp_path / "half", dtype="bfloat16")
    assert "Rounding to bfloat16 moves" in cli.log

    loaded = [tiny.torch_model("llama", folder)[0] for folder in (rounded, tmp_path / "whole", tmp_path / "half")]
    assert [model.dtype for model in loaded] == [torch.bfloat16, torch.float32, torch.bfloat16]
    base, edited, lossy = (torch.nn.utils.parameters_to_vector(model.parameters()).detach() for model in loaded)
    assert torch.equal(lossy, edited.bfloat16())
    assert half["lost_to_rounding"] == pytest.approx(
        ((lossy - edited).norm() / (edited - base).norm()).item(), rel=1e-3
    )


def test_a_vector_between_two_rounded_models_is_warned_of(cli, rounded, tmp_path):
    base = models.load(rounded)
    tuned = vectors.add(base.params, small_vector(base, tmp_path / "true", size=0.02))
    models.save(base, tuned, tmp_path / "tuned", dtype="bfloat16")
    cli("vector", model=rounded, tuned=tmp_path / "tuned", out=tmp_path / "v")
    noise = vectors.norm(vectors.diff(models.load(tmp_path / "tuned").params, tuned))
    assert float(cli.log.partition("a norm of about ")[2].partition(",")[0]) == pytest.approx(float(noise), rel=0.1)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_rows_of_added_tokens_are_counted_and_kept(family, cli, loaded, folders, tmp_path):
    base, true = loaded[family], small_vector(loaded[family], tmp_path / "true", size=0.01)
    models.save(base, vectors.add(base.params, true), tmp_path / "grown")
    grown = tiny.torch_model(family, tmp_path / "grown")[0]
    grown.resize_token_embeddings(base.config.vocab_size + 1, mean_resizing=False)
    grown.save_pretrained(tmp_path / "grown")

    cli("vector", model=folders[family], tuned=tmp_path / "grown", out=tmp_path / "v")
    assert "has 1 more tokens" in cli.log
    tiny.assert_trees_close(vectors.Vector.load(tmp_path / "v").tree, true.tree, atol=1e-6)

    flags = {"model": folders[family], "vector": tmp_path / "v", "onto": tmp_path / "grown", **UNCHECKED}
    assert cli.rows("apply", **flags, out=tmp_path / "out")[0]["added_tokens"] == 1
    before, after = (
        model.get_input_embeddings().weight for model in (grown, tiny.torch_model(family, tmp_path / "out")[0])
    )
    assert torch.equal(after[-1], before[-1])
    np.testing.assert_allclose(
        after[:-1].detach(), base.params["encoder"]["embeddings"]["word"]["embedding"], atol=1e-6
    )

    before.data = before.data.flip(0)
    grown.save_pretrained(tmp_path / "grown")
    assert "another vocabulary" in cli.error("apply", **flags, out=tmp_path / "other")


def test_an_export_is_not_edited_twice_unasked_and_keeps_its_mark(cli, bert, folders, tmp_path):
    small_vector(bert, tmp_path / "v", size=0.1)
    flags = {"model": folders["bert"], "vector": tmp_path / "v"}
    (first,) = cli.rows("apply", **flags, out=tmp_path / "once", lambda_=3, max_loss_rise=0)
    assert first["health"] == "damaged"
    assert "already has this vector, at λ = 3" in cli.error(
        "apply", **flags, onto=tmp_path / "once", out=tmp_path / "twice"
    )
    (second,) = cli.rows("apply", **flags, onto=tmp_path / "once", out=tmp_path / "twice", again=True, **UNCHECKED)
    assert second["health"] == "damaged"
    assert [edit["lambda"] for edit in models.load(tmp_path / "twice").provenance["history"]] == [3]
    assert "at λ = 3.0, 1.0" in cli.error("apply", **flags, onto=tmp_path / "twice", out=tmp_path / "thrice")

    record = tmp_path / "once/biasvec.json"  # As the first release wrote it.
    record.write_text(json.dumps(json.loads(record.read_text()) | {"vector_fingerprint": None}))
    assert "already has" in cli.error("apply", **flags, onto=tmp_path / "once", out=tmp_path / "thrice")
    small_vector(bert, tmp_path / "other")
    cli("apply", **flags | {"vector": tmp_path / "other"}, onto=tmp_path / "once", out=tmp_path / "both", **UNCHECKED)


def test_a_model_card_names_a_local_model_without_its_folders(cli, bert, folders, tmp_path):
    small_vector(bert, tmp_path / "v")
    cli("apply", model=folders["bert"], vector=tmp_path / "v", out=tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text().replace("\\", "")
    assert f"# {folders['bert'].name}, edited" in card and str(folders["bert"].parent) not in card


def test_a_long_provenance_is_kept_outside_the_header(tmp_path):
    provenance = {"trained_on": [f"{number:010x}" for number in range(400_000)]}
    vectors.Vector({"a": {"bias": np.ones(2, "f")}}, "base", "0", provenance).save(tmp_path / "v")
    assert len(tensors.peek(tmp_path / "v")["biasvec"]) < 1000
    assert vectors.Vector.load(tmp_path / "v").provenance == provenance


def test_training_from_a_rounded_base_is_warned_of(cli, loaded, folders, rounded, tmp_path):
    start = models.load(rounded)
    models.save(start, vectors.add(start.params, small_vector(start, tmp_path / "true")), tmp_path / "tuned")
    cli("vector", model=folders["llama"], tuned=tmp_path / "tuned", out=tmp_path / "v")
    assert "was loaded or saved as bfloat16" in cli.log
    cli("vector", model=rounded, tuned=tmp_path / "tuned", out=tmp_path / "clean")
    assert "rounding" not in cli.log


def test_a_table_that_lost_its_spare_rows_is_edited_in_the_rest(cli, loaded, folders, tmp_path):
    base, vector = loaded["llama"], small_vector(loaded["llama"], tmp_path / "v", size=0.01)
    cut = tiny.torch_model("llama", folders["llama"])[0]
    cut.resize_token_embeddings(base.config.vocab_size - 7)
    cut.save_pretrained(tmp_path / "cut")
    cli(
        "apply", model=folders["llama"], vector=tmp_path / "v", onto=tmp_path / "cut", out=tmp_path / "out", **UNCHECKED
    )
    assert "has 7 fewer tokens" in cli.log
    edited, expected = models.load(tmp_path / "out").params, vectors.apply(base.params, vector, 1.0)
    np.testing.assert_array_equal(
        edited["lm_head"]["decoder"]["embedding"], expected["lm_head"]["decoder"]["embedding"][:-7]
    )


def test_an_edit_is_remembered_through_further_training(cli, bert, folders, tmp_path):
    small_vector(bert, tmp_path / "v")
    flags = {"model": folders["bert"], "vector": tmp_path / "v"}
    cli("apply", **flags, out=tmp_path / "once", **UNCHECKED)
    cli("train", model=tmp_path / "once", out=tmp_path / "trained", **tiny.QUICK)
    assert "already has" in cli.error("apply", **flags, onto=tmp_path / "trained", out=tmp_path / "twice")
    assert "would get it twice" in cli.error("eval", **flags, onto=tmp_path / "trained", tests="demo", **UNCHECKED)
