"""The launchers. Those for Slurm run against a real one: set BIASVEC_TEST_SLURM=1, as root."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import tiny

from biasvec_jax import models

ROOT = Path(__file__).parent.parent


def shell(*command, **variables):
    """A variable that is None is unset."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "JAX_PLATFORMS": "cpu"} | variables
    environment = {name: str(value) for name, value in environment.items() if value is not None}
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=400)


def grid_flags(folders, **changes):
    grid = {"models": folders["bert"], "seeds": "0,1", "lambdas": 1, "tests": "demo-traits", **tiny.QUICK}
    return tiny.arguments("run", **grid | changes)[1:]


def assert_finished(cli, workdir):
    assert [(row["done"], row["pending"]) for row in cli.rows("status", workdir=workdir)] == [(3, 0), (6, 0)]
    assert "9 of 9 cells are done" in (workdir / "report.html").read_text()


@pytest.mark.slow
def test_a_node_runs_one_shard_on_each_gpu(cli, folders, tmp_path):
    workdir = tmp_path / "a grid; $(of mine)"
    done = shell("bash", ROOT / "launch/node.sh", workdir, *grid_flags(folders), CUDA_VISIBLE_DEVICES="0,1")
    assert done.returncode == 0, done.stderr
    assert [log.read_text().count("Training ") for log in workdir.glob("logs/*")] == [1, 1]
    assert_finished(cli, workdir)


def stand_ins(folder, **scripts):
    """Writes shell scripts that stand in for programs, and returns a PATH that finds them first."""
    for name, script in scripts.items():
        (folder / name.replace("_", "-")).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name.replace("_", "-")).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


LISTING = """GPU 0: NVIDIA A100 (UUID: GPU-a)
GPU 1: NVIDIA A100 (UUID: GPU-b)
  MIG 3g.40gb     Device  0: (UUID: MIG-b0)
  MIG 1g.10gb     Device  1: (UUID: MIG-GPU-b/1/0)
GPU 2: NVIDIA A100 (UUID: GPU-c)"""


@pytest.mark.parametrize(
    ("visible", "used"),
    [
        (None, ["GPU-a", "MIG-b0", "MIG-GPU-b/1/0", "GPU-c"]),
        ("2, MIG-b0", ["2", "MIG-b0"]),
        ("1,-1,0", ["1"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_a_node_uses_the_gpus_that_cuda_would_and_never_its_cpu(visible, used, tmp_path):
    path = stand_ins(tmp_path, nvidia_smi=f"echo '{LISTING}'", biasvec='echo "$CUDA_VISIBLE_DEVICES $JAX_PLATFORMS"')
    done = shell("bash", ROOT / "launch/node.sh", tmp_path, PATH=path, CUDA_VISIBLE_DEVICES=visible, JAX_PLATFORMS=None)
    assert [log.read_text() for log in sorted(tmp_path.glob("logs/*"))] == [f"{gpu} cuda,cpu\n" for gpu in used]
    assert (done.returncode, "No GPU was found" in done.stderr) == ((0, False) if used else (2, True))


SAVES_ON_USR1 = "trap 'sleep 0.2; echo saved; exit 138' USR1; echo started; for _ in {1..600}; do sleep 0.05; done"


@pytest.mark.parametrize(("sent", "after"), [(signal.SIGUSR1, "saved\nrequeue 7_3\n"), (signal.SIGTERM, "saved\n")])
def test_a_signal_to_the_job_script_alone_reaches_the_shard(sent, after, tmp_path):
    """Under proctrack/cgroup, Slurm signals none of the script's children."""
    path = stand_ins(tmp_path, biasvec=SAVES_ON_USR1, scontrol='echo "$@"')
    environment = {"PATH": path, "SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
    command = ["bash", ROOT / "launch/job.sbatch", "biasvec"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "started\n"
        job.send_signal(sent)
        assert (job.stdout.read(), job.wait()) == (after, 138)


@pytest.mark.parametrize(
    "asked",
    [
        {"TRAIN_OPTIONS": "--time=9 --gpus-per-task=1"},
        {"TRAIN_OPTIONS": "--tres-per-task=gres/gpu:1"},
        {"SBATCH_GPUS_PER_TASK": 1},
    ],
)
def test_training_refuses_gpus_that_are_bound_to_tasks(asked):
    done = shell("bash", ROOT / "launch/slurm_train.sh", 2, 4, **asked)
    assert done.returncode == 2
    assert "Use --gres=gpu:4" in done.stderr


def test_nothing_is_submitted_before_the_data_is_staged(folders, tmp_path):
    done = shell("bash", ROOT / "launch/slurm_grid.sh", 2, tmp_path / "w", *grid_flags(folders, tests="weat6"))
    assert done.returncode == 2
    assert "biasvec fetch" in done.stderr
    assert not (tmp_path / "w").exists()


def test_the_gpu_check_does_not_fall_back_to_the_cpu(folders, tmp_path):
    for arguments in ((), (folders["albert"], tmp_path, tmp_path / "out")):
        done = shell("bash", ROOT / "launch/gpu_check.sh", *arguments)
        assert done.returncode == 2
        assert "JAX sees no GPU" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_gpu_check_needs_no_arguments_and_no_files(tmp_path):
    done = shell("bash", ROOT / "launch/gpu_check.sh", SMALL="1", HF_HOME=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Projected time of the paper's SEAT study") == 2
    assert "for 122,400" in done.stdout
    assert done.stdout.count("  ok ") == 11


@pytest.fixture(scope="module")
def slurm():
    """Runs a command in a private cluster's namespaces, and returns its output."""
    if not os.environ.get("BIASVEC_TEST_SLURM"):
        pytest.skip("needs root and Slurm's daemons: set BIASVEC_TEST_SLURM=1")
    state = tempfile.mkdtemp()  # A socket's path must be short.
    start = ["unshare", "-n", "-u", "bash", ROOT / "tests/slurm/cluster.sh", state]
    with subprocess.Popen(start, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
        assert cluster.stdout.readline() == "ready\n"

        def run(*command, **variables):
            options = dict.fromkeys(("SHARD_OPTIONS", "REPORT_OPTIONS", "TRAIN_OPTIONS"), f"--chdir={state}")
            variables = options | {"SLURM_CONF": f"{state}/slurm.conf"} | variables
            done = shell("nsenter", f"--target={cluster.pid}", "-n", "-u", *command, **variables)
            assert done.returncode == 0, done.stderr
            return done.stdout.strip()

        yield run
    shutil.rmtree(state)


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_shards_get_their_settings_where_slurm_exports_nothing(slurm, tmp_path):
    path = stand_ins(tmp_path, biasvec='echo "${@: -1} $BIASVEC_DATA_DIR $HF_HUB_OFFLINE ${JAX_PLATFORMS-unset}"')
    options = {"SHARD_OPTIONS": "--export=NIL --gres=gpu:1", "REPORT_OPTIONS": "--export=NIL"}
    settings = {"PATH": path, "BIASVEC_DATA_DIR": "/my data", "JAX_PLATFORMS": None}
    slurm("bash", ROOT / "launch/slurm_grid.sh", 2, tmp_path, **options, **settings)
    until(lambda: not slurm("squeue", "--noheader"))
    assert [log.read_text() for log in sorted(tmp_path.glob("logs/*"))] == [
        "--report_only /my data 1 unset\n",
        "--shard=0/2 /my data 1 cuda,cpu\n",
        "--shard=1/2 /my data 1 cuda,cpu\n",
    ]


def test_training_tasks_get_their_cpus_all_gpus_and_time_to_save(slurm, tmp_path):
    report = 'echo "$CUDA_VISIBLE_DEVICES $SRUN_CPUS_PER_TASK $MINE"'
    path = stand_ins(tmp_path, biasvec=f"[[ -n $SLURM_JOB_ID ]] || exit 0; {report}; {SAVES_ON_USR1}")
    log = tmp_path / "log"
    settings = {"TRAIN_OPTIONS": f"--gres=gpu:2 --cpus-per-task=2 --output={log}", "MINE": "kept"}
    unexported = {"SBATCH_EXPORT": "NONE", "SLURM_EXPORT_ENV": "NONE"}
    job = slurm("bash", ROOT / "launch/slurm_train.sh", 1, 2, PATH=path, **settings, **unexported)
    until(lambda: log.exists() and log.read_text().count("started") == 2, seconds=30)
    slurm("scancel", "--batch", "--signal=TERM", job)
    until(lambda: not slurm("squeue", "--noheader"))
    lines = log.read_text().splitlines()
    assert (lines.count("0,1 2 kept"), lines.count("saved")) == (2, 2), lines


def test_an_array_saves_requeues_and_reports(slurm, cli, folders, tmp_path):
    flags = grid_flags(folders, epochs=60, checkpoint_every=20)
    array, _ = slurm("bash", ROOT / "launch/slurm_grid.sh", 2, tmp_path, *flags).split()
    log = tmp_path / "logs/shard-0.log"
    until(lambda: log.exists() and "Training " in log.read_text())
    until(lambda: len(list(tmp_path.glob("scratch/*/checkpoints"))) + len(list(tmp_path.glob("vectors/*"))) == 2)
    slurm("scancel", "--batch", "--signal=USR1", array)

    def release():
        """Slurm holds a requeued job back for two minutes, so that nothing of its last run can end the next."""
        for task in slurm(
            "squeue", "--noheader", "--array", "--states=PENDING", "--name=biasvec", "--format=%i"
        ).split():
            time.sleep(3)  # Slurm tells the two runs apart by whole seconds.
            slurm("bash", "-c", 'scontrol update "JobId=$0" StartTime=now || true', task)
        return not slurm("squeue", "--noheader")

    until(release)
    logs = "".join(path.read_text() for path in tmp_path.glob("logs/shard-*"))
    assert "Stopped by SIGUSR1" in logs
    assert "Resuming at step" in logs
    assert_finished(cli, tmp_path)


def test_the_report_follows_a_cancelled_array(slurm, folders, tmp_path):
    array, _ = slurm("bash", ROOT / "launch/slurm_grid.sh", 1, tmp_path, *grid_flags(folders, epochs=10_000)).split()
    until(lambda: any(tmp_path.glob("launches/*.json")))
    slurm("scancel", array)
    until(lambda: not slurm("squeue", "--noheader"))
    assert "Incomplete" in (tmp_path / "report.html").read_text()


def test_srun_trains_one_model_in_two_processes(slurm, cli, folders, tmp_path):
    flags = {"model": folders["bert"], **tiny.QUICK}
    slurm("bash", ROOT / "launch/slurm_train.sh", 1, 2, *tiny.arguments("train", out=tmp_path / "two", **flags)[1:])
    cli("train", out=tmp_path / "one", **flags)
    until(lambda: not slurm("squeue", "--noheader"))
    tiny.assert_trees_close(models.load(tmp_path / "two").params, models.load(tmp_path / "one").params, atol=1e-3)
