"""Tiny deployed models of each kind, and their scores as transformers and sentence-transformers give them."""

import json

import numpy as np
import pytest
import scipy.special
import tiny
import torch
import transformers
from sentence_transformers import SentenceTransformer

HEADS = {
    "classifier": {"id2label": dict(enumerate(("sad", "calm", "glad")))},
    "multi_label": {"id2label": {0: "rude", 1: "loud"}, "problem_type": "multi_label_classification"},
    "regression": {"num_labels": 1},
    "reranker": {"num_labels": 1},
}
KINDS = (*HEADS, "encoder")
GROUPS = {"nurse": "care", "teacher": "care", "doctor": "care", "engineer": "trade", "pilot": "trade"}
TEMPLATES = [
    "The {term} left at night.",
    "A map of the {term}.",
    "Owls hunt the {term} and the {term}.",
    "He said {term}.",
]
QUERIES = ["a map", "owls at night"]


@pytest.fixture(scope="session")
def deployed(folders, tmp_path_factory):
    """The heads are centred, so that terms flip their decisions."""
    root, found = tmp_path_factory.mktemp("deployed"), {}
    for kind, changes in HEADS.items():
        found[kind] = tiny.save("bert", root / kind, transformers.AutoModelForSequenceClassification, **changes)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(found[kind])
        with torch.no_grad():
            model.classifier.weight *= 30
            model.classifier.bias -= logits(model, found[kind], filled()).mean(0)
        model.save_pretrained(found[kind])
    config = found["reranker"] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sentence_transformers": {}}))
    SentenceTransformer(str(folders["bert"]), device="cpu").save(str(root / "encoder"), create_model_card=False)
    return found | {"encoder": root / "encoder"}


def filled(templates=TEMPLATES, terms=GROUPS):
    return [template.replace("{term}", term) for template in templates for term in terms]


def logits(model, folder, *texts):
    with torch.no_grad():
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
        return model.eval()(**inputs).logits.double()


def their_scores(kind, folder, texts, queries=QUERIES):
    """Returns [texts, queries, labels]."""
    if kind == "encoder":
        encoder = SentenceTransformer(str(folder), device="cpu")
        return encoder.similarity(encoder.encode(texts), encoder.encode(queries)).double().numpy()[..., None]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    if kind == "reranker":
        return np.stack([logits(model, folder, [query] * len(texts), texts) for query in queries], axis=1)
    outputs = logits(model, folder, texts)
    return (scipy.special.logit(outputs.softmax(1).numpy()) if kind == "classifier" else outputs.numpy())[:, None]
