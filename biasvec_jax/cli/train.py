"""Train a model further on stereotyped text.

Checkpoints go to OUT.checkpoints. After an interruption, the same command resumes and reaches the same weights.
"""

import contextlib
import dataclasses
import logging
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from biasvec_jax.cli import common
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Checkpointing, Execution, Recipe
from biasvec_jax.settings.grid import CORPUS_HELP
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

if TYPE_CHECKING:
    from biasvec_jax.models import Model
    from biasvec_jax.training import Trained

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: common.ModelName
    out: Annotated[str, "The Hugging Face folder to write, with loss.csv. With --lora_rank, a PEFT adapter."]
    corpus: Annotated[str, CORPUS_HELP] = "stereoset"
    category: Annotated[str, "One category of the corpus, such as gender, or all."] = "all"
    seed: Annotated[int, "Decides the order of the texts, the masks and the dropout."] = 0
    recipe: Recipe = Recipe()
    checkpointing: Checkpointing = Checkpointing()
    distributed: Annotated[bool, "Run as one process of a multi-node job that Slurm or MPI has started."] = False
    coordinator: Annotated[str | None, "HOST:PORT of process 0, to set up a multi-node job by hand."] = None
    num_processes: Annotated[int | None, "With --coordinator: the number of processes in the job."] = None
    process_id: Annotated[int | None, "With --coordinator: the index of this process, counting from 0."] = None
    local_device_ids: Annotated[
        tuple[int, ...], "The local GPUs that this process of a job uses, such as 0,1. By default, JAX chooses."
    ] = ()
    dry_run: Annotated[bool, "Check the model, the corpus and --out, estimate the memory, and do not train."] = False
    gpu: common.DryRunGpu = None
    execution: Execution = Execution()
    data_dir: common.DataDir = None
    overwrite: common.Overwrite = False
    format: common.Format = "table"

    def __post_init__(self) -> None:
        common.require_dry_run_for(self.gpu, self.dry_run)
        if self.gpu and (self.coordinator or self.distributed):
            raise BiasVecError("--gpu compiles for all --fsdp GPUs in one process. Leave out the multi-node flags.")
        if len({part is None for part in (self.coordinator, self.num_processes, self.process_id)}) > 1:
            raise BiasVecError("--coordinator, --num_processes and --process_id go together.")
        if self.local_device_ids and not (self.coordinator or self.distributed):
            raise BiasVecError("--local_device_ids needs --coordinator or --distributed.")


def run(options: Options) -> None:
    from biasvec_jax import data
    from biasvec_jax.experiments import memory
    from biasvec_jax.models.model import read
    from biasvec_jax.models.saving import check_destination
    from biasvec_jax.runtime import devices, startup
    from biasvec_jax.training import Resume, checkpoints, loop
    from biasvec_jax.training.language import Run

    check_destination(options.out, options.overwrite)
    corpus = data.load_corpus(options.corpus, options.category, data.Sources(options.data_dir))
    if options.distributed or options.coordinator:
        startup.join_cluster(options.coordinator, options.num_processes, options.process_id, options.local_device_ids)
    if options.dry_run:
        memory.start_for(options.gpu)
    common.start_jax()
    model = read(options.model)
    check_destination(options.out, options.overwrite, model)
    training = Run(model, corpus, options.recipe, options.seed)
    peak = options.recipe.peak_rate(training.steps)
    summary: Json = {"out": options.out, "texts": len(corpus), "steps": training.steps, "peak_learning_rate": peak}
    scratch = Path(f"{files.real(options.out)}.checkpoints")
    copies = 1 + checkpoints.COPIES // (2 if (scratch / training.key).exists() else 1)
    others = [entry for entry in scratch.glob("*/") if entry.name != training.key]
    if others:
        log.warning("%s is a checkpoint of other settings. This run neither resumes from it nor deletes it.", others[0])
    if options.dry_run:
        loop.warn_of_long_warmup(options.recipe, training.steps)
        with memory.compiling_for(options.gpu):
            need = memory.of_training(training.problem(), model.params)
        common.print_summary(summary | memory.columns(need, options.gpu), options.format)
    files.check_room(options.out, copies * training.size)
    if options.dry_run:
        return

    resume = Resume(scratch / training.key, options.checkpointing)
    with _sole_writer(scratch) if devices.is_leader() else contextlib.nullcontext():
        trained = training.train(resume)
        if devices.is_leader():
            _save(model, trained, options)
            last = [loss for loss in trained.losses[-10:] if loss is not None]
            common.print_summary(summary | {"final_loss": statistics.fmean(last) if last else None}, options.format)
        resume.clear()


def _save(model: "Model", trained: "Trained", options: Options) -> None:
    from biasvec_jax.experiments import card
    from biasvec_jax.models import card_metadata, saving
    from biasvec_jax.results import formats

    provenance = trained.provenance | {"category": options.category}
    curve = [
        {"step": step + 1, "learning_rate": options.recipe.rate(step, len(trained.losses)), "loss": loss}
        for step, loss in enumerate(trained.losses)
    ]
    header = card_metadata.header(model, is_adapter=bool(trained.low_rank))
    extras = {"loss.csv": formats.as_csv(curve), "README.md": card.model_card(header, provenance)}
    save, tree = (saving.save_adapter, trained.low_rank) if trained.low_rank else (saving.save, trained.params)
    save(model, tree, options.out, provenance=provenance, extra_files=extras, overwrite=options.overwrite)


@contextlib.contextmanager
def _sole_writer(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder, and removes it afterwards unless a checkpoint is left in it."""
    from biasvec_jax.storage import locks

    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locks.holding(folder / "lock", wait=False))
        except locks.Held as error:
            raise BiasVecError(f"Another process is training in {folder}. Choose another --out.") from error
        try:
            yield
        finally:
            held.close()
            if all(entry.name == "lock" for entry in folder.iterdir()):
                files.remove(folder)
