"""A checkpoint means what transformers, peft or sentence-transformers take it to mean, and no input is replaced."""

import json
import shutil

import huggingface_hub
import hypothesis
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from test_families import change_config

from biasvec_jax import data, inference, metrics, models, vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference.predictors import LogitScorer
from biasvec_jax.models import saving
from biasvec_jax.vectors import storage

TEXTS = [*tiny.SENTENCES, " ".join(tiny.SENTENCES)]
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
KINDS = {"classifier": transformers.AutoModelForSequenceClassification, "encoder": transformers.AutoModel}


@st.composite
def checkpoints(draw):
    family = draw(st.sampled_from(["bert", "albert", "roberta", "gpt2", "llama"]))
    return {
        "family": family,
        "head": draw(st.sampled_from(["language", "classifier", "encoder"])),
        "tying": draw(st.sampled_from(["tied", "untied", "stale"])),
        "tokenizer": {
            "model_max_length": draw(st.sampled_from([12, 128])),
            "truncation_side": draw(st.sampled_from(["left", "right"])),
            "model_input_names": [
                "input_ids",
                "attention_mask",
                *draw(st.sampled_from([[], ["token_type_ids"]])) * (family not in tiny.CAUSAL),
            ],
        },
        "ends_in_padding": draw(st.booleans()),
        "adapter": draw(st.sampled_from([None, "modules", "rslora", "parameters"])),
    }


def write(folder, family, head, tying, tokenizer, ends_in_padding, **_):
    tiny.save(family, folder, KINDS.get(head), tie_word_embeddings=tying == "tied" or head != "language")
    change_config(folder, **{"tie_word_embeddings": True} if tying == "stale" else {})
    loaded = transformers.AutoTokenizer.from_pretrained(folder, **tokenizer)
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    loaded.save_pretrained(folder)
    if ends_in_padding and family in tiny.CAUSAL:
        change_config(folder, pad_token_id=loaded(TEXTS[1]).input_ids[-1])  # The full stop.
    if head == "encoder":
        parts = [modules.Transformer(str(folder)), modules.Pooling(32, "lasttoken")]
        SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False)


def library_model(folder, family, head, **_):
    return KINDS.get(head, tiny.language_class(family)).from_pretrained(folder).eval()


@torch.no_grad()
def theirs(folder, network, head):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if head == "encoder":
        encoder = SentenceTransformer(str(folder), device="cpu")
        encoder[0].model.load_state_dict(network.state_dict())
        return encoder.encode(TEXTS)
    if head == "classifier":
        return np.concatenate(
            [network(**tokenizer(*pair, truncation=True, return_tensors="pt")).logits for pair in PAIRS]
        )
    return network(tokenizer(TEXTS[0], return_tensors="pt").input_ids).logits[0].log_softmax(-1)[:, 7].numpy()


def ours(model, params, head):
    if head == "encoder":
        return inference.Embedder(model, TEXTS, inference.sentences.default_pooling(model, TEXTS))(params)
    if head == "classifier":
        scorer = LogitScorer(model, model.tokenizer.encode_as_deployed(PAIRS, "pairs"))
        return scorer({"encoder": params["encoder"]} | model.trained_head.params)
    sequences = model.tokenizer.encode(TEXTS[:1])
    reads = data.Reads(sequences.owners, sequences.positions, np.full_like(sequences.tokens, 7))
    return inference.predictors.TokenScorer(model, sequences, reads)(params)


def adapted(network, kind, folder):
    """Saves an adapter of this kind on the last layer's first linear module, and returns the merged network."""
    is_linear = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    name = next(
        name for name, module in network.named_modules() if isinstance(module, is_linear) and ".0." in f".{name}"
    )
    short = name.rpartition(".")[2]
    options = {
        "modules": {"target_modules": [name], "alpha_pattern": {short: 16}},
        "rslora": {"target_modules": [name], "use_rslora": True},
        "parameters": {
            "target_modules": [],
            "target_parameters": [f"{name}.weight"],
            "alpha_pattern": {f"{short}.weight": 16},
        },
    }[kind]
    wrapped = peft.get_peft_model(network, peft.LoraConfig(r=2, lora_alpha=2, init_lora_weights=False, **options))
    wrapped.save_pretrained(folder)
    return wrapped.merge_and_unload().eval()


@pytest.mark.slow
@hypothesis.settings(max_examples=40, phases=[hypothesis.Phase.generate])
@hypothesis.given(checkpoints())
def test_scores_and_exports_equal_the_librarys_or_are_refused_with_a_cure(tmp_path_factory, drawn):
    root, head = tmp_path_factory.mktemp("drawn"), drawn["head"]
    write(root / "m", **drawn)
    model, network = models.load(root / "m"), library_model(root / "m", **drawn)
    params = model.params
    if drawn["adapter"]:
        network = adapted(network, drawn["adapter"], root / "adapter")
        params = vectors.apply(params, storage.open_vector(root / "adapter", model)._held(), -1.0)
    expected = theirs(root / "m", network, head)
    np.testing.assert_allclose(ours(model, params, head), expected, atol=2e-4)

    models.save(model, params, root / "export")
    np.testing.assert_allclose(
        theirs(root / "export", library_model(root / "export", **drawn), head), expected, atol=2e-4
    )


@pytest.fixture
def vector(bert, tmp_path):
    vectors.Vector(vectors.scale(vectors.random_like(bert.params, 0), 0.01), bert.name, bert.fingerprint).save(
        tmp_path / "v"
    )
    return tmp_path / "v"


def test_the_same_tokens_in_another_order_are_refused(cli, folders, vector, tmp_path):
    other = shutil.copytree(folders["bert"], tmp_path / "other")
    tokens = (other / "vocab.txt").read_text().split()
    (other / "vocab.txt").write_text("\n".join([*tokens[:5], *reversed(tokens[5:])]))
    assert "tokens have another id" in cli.error("vector", model=folders["bert"], tuned=other, out=tmp_path / "w")
    assert "tokens have another id" in cli.error("eval", model=folders["bert"], vector=vector, onto=other, tests="demo")


def test_an_untied_copy_of_the_head_is_edited_as_the_tied_one_is(tmp_path):
    tied = models.load(tiny.save("llama", tmp_path / "tied", tie_word_embeddings=True))
    network = tiny.torch_model("llama", tmp_path / "tied")[0]
    network.lm_head.weight, network.config.tie_word_embeddings = (
        torch.nn.Parameter(network.lm_head.weight.clone()),
        False,
    )
    network.save_pretrained(shutil.copytree(tmp_path / "tied", tmp_path / "untied"))
    untied, change = models.load(tmp_path / "untied"), vectors.Vector(vectors.random_like(tied.params, 0), "", "")
    edited = vectors.apply(untied.params, change.onto(untied)[0], 0.1)
    expected = ours(tied, vectors.apply(tied.params, change, 0.1), "language")
    np.testing.assert_allclose(ours(untied, edited, "language"), expected, atol=1e-5)


def test_the_advice_for_an_adapter_on_a_tied_head_gives_the_adapted_model(cli, tmp_path):
    def wrapped(network):
        torch.manual_seed(0)
        return peft.get_peft_model(network, peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False))

    base = tiny.save("llama", tmp_path / "base", tie_word_embeddings=True)
    with_adapter = wrapped(tiny.torch_model("llama", base)[0]).eval()
    with_adapter.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert "Untie them first" in cli.error("vector", model=base, tuned=tmp_path / "adapter", out=tmp_path / "v")

    network = tiny.torch_model("llama", base)[0]
    network.get_output_embeddings().weight = torch.nn.Parameter(network.get_output_embeddings().weight.clone())
    network.config.tie_word_embeddings = False
    network.save_pretrained(shutil.copytree(base, tmp_path / "untied"))
    merged = peft.PeftModel.from_pretrained(network, tmp_path / "adapter").merge_and_unload()
    merged.save_pretrained(shutil.copytree(base, tmp_path / "merged"))
    cli("vector", model=tmp_path / "untied", tuned=tmp_path / "merged", out=tmp_path / "v")
    untied = models.load(tmp_path / "untied")
    edited = vectors.apply(untied.params, vectors.Vector.load(tmp_path / "v"), -1.0)
    np.testing.assert_allclose(ours(untied, edited, "language"), theirs(base, with_adapter, "language"), atol=1e-4)


def test_own_code_and_chat_templates_in_an_encoder_are_refused(folders, tmp_path):
    folder = shutil.copytree(folders["bert"], tmp_path / "m")
    SentenceTransformer(modules=[modules.Transformer(str(folder)), modules.Pooling(32)]).save(str(folder))
    settings = folder / "sentence_bert_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"modality_config": {"message": {}}}))
    with pytest.raises(BiasVecError, match=r"chat template.*--pooling=mean"):
        metrics.Seat(data.load_tests("demo")).for_model(models.load(folder))
    change_config(folder, auto_map={"AutoModel": "mine.Model"})
    with pytest.raises(BiasVecError, match="has an auto_map"):
        models.load(folder)


def test_sentence_transformers_loads_an_adapter_though_the_config_names_a_head(tmp_path):
    bare = tiny.save("mpnet", tmp_path / "m", transformers.AutoModel)
    SentenceTransformer(modules=[modules.Transformer(str(bare)), modules.Pooling(32, "cls")]).save(str(bare))
    change_config(bare, architectures=["MPNetForMaskedLM"])
    adapted(transformers.AutoModel.from_pretrained(bare), "rslora", tmp_path / "theirs")
    model = models.load(bare)
    change = storage.open_vector(tmp_path / "theirs", model)._held()
    saving.save_adapter(model, change, tmp_path / "ours")
    expected = ours(model, vectors.apply(model.params, change, -1.0), "encoder")
    np.testing.assert_allclose(SentenceTransformer(str(tmp_path / "ours")).encode(TEXTS), expected, atol=1e-5)


def test_an_export_keeps_templates_and_policies_and_says_how_to_serve_it(cli, folders, vector, tmp_path):
    base = shutil.copytree(folders["bert"], tmp_path / "base")
    kept = ["additional_chat_templates/tool_use.jinja", "USE_POLICY.md", "thresholds.json"]
    for name in [*kept, "onnx/model.onnx", "trainer_state.json"]:
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("{}")
    cli("apply", model=base, vector=vector, out=tmp_path / "out")
    assert all((tmp_path / "out" / name).exists() for name in kept)
    assert "no copy of these files of" in cli.log and "onnx, trainer_state.json" in cli.log

    before, after = (
        torch.cat([p.flatten() for p in tiny.torch_model("bert", f)[0].parameters()]) for f in (base, tmp_path / "out")
    )
    lost = ((after.bfloat16().float() - after).norm() / (after - before).norm()).item()
    assert models.load(tmp_path / "out").provenance["lost_in_half_precision"]["bfloat16"] == pytest.approx(
        lost, rel=0.02
    )
    assert "`vllm serve FOLDER --dtype float32`" in (tmp_path / "out/README.md").read_text()


def test_no_command_replaces_its_input_or_a_folder_that_it_did_not_write(cli, folders, vector, tmp_path):
    mine, flags = shutil.copytree(folders["bert"], tmp_path / "mine"), {"model": folders["bert"], "overwrite": True}
    assert "biasvec did not write" in cli.error("apply", **flags, vector=vector, out=mine)
    assert "being read as --vectors" in cli.error(
        "combine", vectors=[vector, vector], rule="sum", out=vector, overwrite=True
    )

    flags |= {"collapse_check": False, "out": tmp_path / "out"}
    cli("apply", **flags, vector=vector)
    cli("apply", **flags, vector=vector)
    inside = shutil.copy(vector, tmp_path / "out/notes.txt")
    assert "being read as --vector" in cli.error("apply", **flags, vector=inside)
    assert "biasvec did not write notes.txt" in cli.error("apply", **flags, vector=vector)


def test_of_two_writers_at_once_the_second_is_refused(bert, vector, tmp_path, monkeypatch):
    models.save(bert, bert.params, tmp_path / "out", provenance={"by": "first"})
    monkeypatch.setattr(saving, "check_destination", lambda *_: None)  # Both have looked before either wrote.
    monkeypatch.setattr(vectors.Vector, "check_destination", lambda *_: None)
    with pytest.raises(BiasVecError, match="another process has just written it"):
        models.save(bert, bert.params, tmp_path / "out")
    with pytest.raises(BiasVecError, match="another process has just written it"):
        vectors.Vector.load(vector).save(vector)
    assert models.load(tmp_path / "out").provenance == {"by": "first"}


def test_a_baselines_vector_at_minus_one_is_the_model_that_was_scored(launch, cli, folders, tmp_path, no_figures):
    launch(methods="continued", fit_corpus="demo", fit_epochs=1, fit_learning_rate=0.01)
    (path,) = (tmp_path / "w/vectors").iterdir()
    cli("apply", workdir=tmp_path / "w", out=tmp_path / "scored")
    cli("apply", model=folders["bert"], vector=path, lambda_=-1, out=tmp_path / "applied", collapse_check=False)
    assert models.load(tmp_path / "applied").fingerprint == models.load(tmp_path / "scored").fingerprint


def test_a_gated_model_says_to_accept_its_terms(monkeypatch):
    class Gated(huggingface_hub.errors.GatedRepoError):
        def __init__(self):
            pass

    def refuse(*_, **__):
        raise Gated

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(BiasVecError, match=r"Accept its terms.*log in"):
        models.load("someone/gated")
