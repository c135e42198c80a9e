"""What one version of Python and JAX stores, another opens. `.ci/newest` names the other one."""

import json
import os
import signal
import sys

import pytest
import tiny
from test_processes import TRAINING, has_checkpoint

from biasvec_jax import models, vectors

OTHER = os.environ.get("BIASVEC_OTHER_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not OTHER, reason="set BIASVEC_OTHER_PYTHON to the Python of another environment"),
    pytest.mark.parametrize(("first", "second"), [(OTHER, sys.executable), (sys.executable, OTHER)], ids=["in", "out"]),
]


def test_a_store_is_reused_whole_and_exports_its_vector(first, second, spawn, bert, folders, tmp_path):
    def stored():
        return {path: path.read_bytes() for kind in ("cells/*", "fits", "vectors") for path in store.glob(f"{kind}/*")}

    store = tmp_path / "store"
    flags = {"models": folders["bert"], "workdir": store, "tests": "demo", "lambdas": 2, "format": "json", **tiny.QUICK}
    rows, before = json.loads(tiny.finish(spawn("run", python=first, **flags))[0]), stored()
    again = json.loads(tiny.finish(spawn("run", python=second, **flags))[0])
    assert [row["value"] for row in again] == [row["value"] for row in rows] != []
    assert stored() == before

    tiny.finish(spawn("apply", python=second, workdir=store, method="bias_vector", lambda_=2, out=tmp_path / "export"))
    (vector,) = map(vectors.Vector.load, store.glob("vectors/*.safetensors"))
    expected = vectors.apply(bert.params, vector.for_model(bert), 2.0)
    tiny.assert_trees_close(models.load(tmp_path / "export").params, expected, atol=1e-6)


def test_a_checkpoint_resumes(first, second, spawn, cli, bert, folders, tmp_path):
    flags = {"model": folders["bert"], "out": tmp_path / "tuned", **TRAINING}
    process = spawn("train", python=first, checkpoint_every=3, **flags)
    tiny.wait_for(lambda: has_checkpoint(tmp_path), process)
    process.send_signal(signal.SIGTERM)
    tiny.finish(process, 128 + signal.SIGTERM)
    assert "Resuming at step" in tiny.finish(spawn("train", python=second, **flags))[1]
    cli("train", **flags | {"out": tmp_path / "straight"})
    tiny.assert_same_run(tmp_path / "tuned", tmp_path / "straight", bert)
