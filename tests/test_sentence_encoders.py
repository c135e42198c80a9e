"""Sentence-transformers models: their modules beside the library's, `sts`, `fair_embeddings` and their exports."""

import csv
import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import tiny
import torch
import transformers
from scipy import stats
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from biasvec_jax import data, inference, models, results, training, vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.models import card_metadata
from biasvec_jax.settings import Budget, Recipe
from biasvec_jax.training.objectives.even_embeddings import GROUP_WEIGHT, EvenEmbeddings, even_handed

TEXTS = [*tiny.SENTENCES, "The nurse said so, and " * 9]
MODES = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Every kind of module that is supported, with a prompt that is left out of the pooling."""
    root = tmp_path_factory.mktemp("encoder")
    bare = tiny.save("mpnet", root / "bare", transformers.AutoModel)
    (bare / "README.md").unlink(missing_ok=True)
    norm = modules.LayerNorm(12)
    torch.nn.init.normal_(norm.norm.weight), torch.nn.init.normal_(norm.norm.bias)
    parts = [
        modules.Transformer(str(bare), max_seq_length=24),
        modules.Pooling(32, MODES, include_prompt=False),
        modules.Dense(6 * 32, 12, use_residual=True),
        modules.Dropout(0.5),
        norm,
        modules.Dense(12, 12, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]
    whole = SentenceTransformer(modules=parts, prompts={"q": "Ask the nurse: "}, default_prompt_name="q", device="cpu")
    whole.save(str(root / "whole"), create_model_card=False)
    (root / "whole/README.md").write_text("---\nlicense: other\nlicense_name: 'ours: v1'\n---\n# Mine\n")
    return root / "whole"


@pytest.fixture(scope="module")
def rated(encoder, tmp_path_factory):
    """Ratings from 0 to 4 that follow the encoder's own cosines, so that there is something to lose."""
    texts, path = data.load_corpus("neutral").texts, tmp_path_factory.mktemp("sts") / "rated.csv"
    embeddings = theirs(encoder, texts[:31])
    ranks = (embeddings[:-1] * embeddings[1:]).sum(axis=1).argsort().argsort()
    rows = [(texts[at], texts[at + 1], rank // 6) for at, rank in enumerate(ranks)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("sentence1", "sentence2", "score"), *rows])
    return path, rows


def theirs(folder, texts):
    return SentenceTransformer(str(folder), device="cpu").encode(list(texts))


def test_the_models_own_pooling_is_the_librarys(encoder, caplog):
    model, expected = models.load(encoder), theirs(encoder, TEXTS)
    np.testing.assert_allclose(inference.Embedder(model, TEXTS, "model")(model.params), expected, atol=1e-5)
    assert "1 of 5 texts are longer than 24 tokens" in caplog.text
    np.testing.assert_allclose(inference.embedding_fn(model, TEXTS, "model")(model.params), expected, atol=1e-5)


def test_the_older_layout_is_read_as_the_library_reads_it(folders, tmp_path):
    folder = shutil.copytree(folders["roberta"], tmp_path / "old")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(kinds.items())
    ]
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": listed,
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 9, "do_lower_case": True},
        "config_sentence_transformers.json": {"truncate_dim": 40},
    }.items():
        (folder / name).write_text(json.dumps(content))
    model = models.load(folder)
    np.testing.assert_allclose(
        inference.Embedder(model, TEXTS, "model")(model.params), theirs(folder, TEXTS), atol=1e-5
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", "Dropout", "CNN", "Supported are the library's own Transformer, then Pooling"),
        ("modules.json", '"1_Pooling"', '"../elsewhere"', "a `path` within its folder"),
        ("1_Pooling/config.json", '"max"', '"median"', "'median', and only 'cls', 'max'"),
        ("1_Pooling/config.json", '"max",', "", "do not fit the 160 features"),
        ("2_Dense/config.json", "Tanh", "Mish", "'Mish', and only 'Identity'"),
    ],
)
def test_a_module_that_is_not_computed_is_refused(file, old, new, message, encoder, tmp_path):
    path = shutil.copytree(encoder, tmp_path / "m") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BiasVecError, match=message):
        inference.Embedder(models.load(tmp_path / "m"), TEXTS, "model")


def test_sts_is_scipys_and_other_pooling_gets_a_note(cli, encoder, folders, rated):
    path, pairs = rated
    flags = {"metrics": "sts", "sts_pairs": path, "collapse_check": False}
    (row,) = cli.rows("eval", model=encoder, pooling="model", **flags)
    first, second, ratings = zip(*pairs, strict=True)
    cosines = (theirs(encoder, first) * theirs(encoder, second)).sum(axis=1)
    assert row["value"] == pytest.approx(stats.spearmanr(cosines, ratings).statistic, abs=1e-6)
    assert "mean pooling" not in cli.log
    assert cli.rows("eval", model=encoder, **flags) == [row]

    cli("eval", model=encoder, pooling="mean", **flags)
    assert "sts uses mean pooling" in cli.log
    assert "no modules.json" in cli.error("eval", model=folders["bert"], pooling="model", **flags)


def test_the_teacher_puts_other_texts_equally_near_all_versions():
    embeddings, owners = np.random.default_rng(0).normal(size=(9, 6)), np.array([0, 0, 1, 1, 2, 2, 3, 4, 5])
    wanted = even_handed(embeddings, owners, directions=2).wanted
    np.testing.assert_allclose(np.linalg.norm(wanted, axis=1), np.linalg.norm(embeddings, axis=1), rtol=1e-6)
    unit = wanted / np.linalg.norm(wanted, axis=1, keepdims=True)
    np.testing.assert_allclose(unit[6:] @ unit[0:6:2].T, unit[6:] @ unit[1:6:2].T, atol=1e-6)
    assert (np.linalg.norm(unit[0:6:2] - unit[1:6:2], axis=1) > 0.1).all(), "the groups stay apart"


def test_the_loss_is_the_librarys_distance_from_the_teacher(encoder):
    model, versions = models.load(encoder), [["He left.", "She left."], ["A map."], ["Owls hunt mainly at night."]]
    objective = EvenEmbeddings(model, versions, directions=1)
    trained = training.train(
        model, objective.inputs, Recipe(max_steps=2, warmup_steps=0, learning_rate=1e-5), objective=objective
    )
    before = theirs(encoder, [text for texts in versions for text in texts])
    wanted, basis = even_handed(before, np.array([0, 0, 1, 2]), 1)
    assert abs(basis[:, 0] @ (before[0] - before[1])) == pytest.approx(np.linalg.norm(before[0] - before[1]), rel=1e-4)
    expected = (np.square(before - wanted).sum() + (GROUP_WEIGHT - 1) * np.square((before - wanted) @ basis).sum()) / 4
    assert trained.losses[0] == pytest.approx(expected, rel=1e-3)
    assert trained.losses[1] < trained.losses[0]


def test_from_an_encoder_to_an_export_that_the_library_loads(cli, encoder, rated, tmp_path, no_figures):
    (tmp_path / "words.json").write_text('{"gender": [["he", "she"], ["man", "woman"]]}')
    grid = {"models": encoder, "methods": "fair_embeddings,fair_embeddings_random", "categories": "gender"}
    grid |= {"fit_corpus": "neutral", "attribute_words": tmp_path / "words.json", "max_steps": 3, "warmup_steps": 0}
    grid |= {"batch_size": 8, "tests": "demo", "pooling": "model", "lambdas": "0.001,300", "workdir": tmp_path / "w"}
    found = {row["lambda"]: row["health"] for row in cli.rows("run", **grid) if row["method"] == "fair_embeddings"}
    assert found[0.001] == "ok" and found[300] in ("damaged", "collapsed")
    cli("run", **grid, metrics="seat,sts", sts_pairs=rated[0])

    def health(limit):
        frame = results.read_results(tmp_path / "w", Budget(max_sts_loss=limit, max_fidelity_loss=2, collapse_spread=0))
        return frame.query("metric == 'sts'").fillna({"lambda": 0}).set_index(["method", "lambda"])

    rows = health(0.02)
    falls = rows.value["base", 0] - rows.value.drop("base")
    assert rows.health.drop("base").tolist() == ["damaged" if fall > 0.02 else "ok" for fall in falls]
    assert set(rows.health.drop("base")) == {"ok", "damaged"}
    assert set(health(2).health.drop("base")) == {"ok"}

    out = tmp_path / "out"
    for _ in range(2):
        cli("apply", workdir=tmp_path / "w", method="fair_embeddings", lambda_=300, out=out, overwrite=True)
    edited = models.load(out)
    ours = inference.Embedder(edited, TEXTS, "model")(edited.params)
    np.testing.assert_allclose(ours, theirs(out, TEXTS), atol=1e-4)
    assert np.abs(ours - theirs(encoder, TEXTS)).max() > 0.01
    for path in encoder.rglob("*"):
        if path.is_file() and path not in (encoder / "model.safetensors", encoder / "README.md"):
            assert (out / path.relative_to(encoder)).read_bytes() == path.read_bytes()
    assert vectors.norm(vectors.diff(edited.params, models.load(encoder).params, vectors.kind("norm"))) == 0
    card = huggingface_hub.ModelCard.load(out / "README.md").data
    assert (card.library_name, card.base_model) == ("sentence-transformers", "whole")
    assert (card.license, card.license_name) == ("other", "ours: v1")


def test_a_snapshot_that_transformers_cached_is_completed_for_an_export(encoder, tmp_path, monkeypatch, caplog):
    snapshot = tmp_path / "commit"
    shutil.copytree(encoder, snapshot, ignore=shutil.ignore_patterns("*_[A-Z]*", "*sentence*", "modules.json", "*.md"))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: str(snapshot / "config.json"))
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert not models.load("owner/name").has_sentence_modules
    assert "may lack its licence and any sentence-transformers modules" in caplog.text
    models.hub.complete.cache_clear()
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [])
    model, asked = models.load("owner/name"), []

    def download(repo, revision, allow_patterns, ignore_patterns=None):
        asked.append((repo, revision))
        if "*.json" in allow_patterns:
            assert "special_tokens_map.json" in ignore_patterns, "it would change the model's identity"
        for path in (path for pattern in allow_patterns for path in encoder.glob(pattern)):
            (snapshot / path.relative_to(encoder)).parent.mkdir(exist_ok=True)
            shutil.copy(path, snapshot / path.relative_to(encoder))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    models.save(model, model.params, tmp_path / "out")
    assert set(asked) == {("owner/name", "commit")}
    np.testing.assert_array_equal(theirs(tmp_path / "out", TEXTS), theirs(encoder, TEXTS))
    assert "base_model: owner/name\n" in card_metadata.header(model)


def test_an_export_keeps_a_modules_own_code_and_names_what_it_leaves_out(encoder, tmp_path, caplog):
    folder = shutil.copytree(encoder, tmp_path / "m")
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*listed[:-1], listed[-1] | {"type": "mine.Normalize"}]))
    for name in ("mine.py", "private.csv"):
        (folder / name).write_text("0\n")
    model = models.load(folder)
    models.save(model, model.params, tmp_path / "out")
    assert (tmp_path / "out/mine.py").exists() and not (tmp_path / "out/private.csv").exists()
    assert f"gets no copy of these files of {folder}: private.csv." in caplog.text
