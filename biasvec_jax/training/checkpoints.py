"""Resumable training state, kept with Orbax."""

import contextlib
import dataclasses
import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from biasvec_jax.errors import BiasVecError, cannot_write, first_line
from biasvec_jax.runtime import devices
from biasvec_jax.settings import Checkpointing
from biasvec_jax.storage import files, versions

# The disk space that checkpoints need, as a multiple of the weights' size. A checkpoint has the weights and Adam's two
# moments, and two checkpoints exist while the newer replaces the older.
COPIES = 6


@dataclasses.dataclass(frozen=True)
class Resume:
    """Where and how often training saves checkpoints.

    Each run gets a subfolder that is named by a hash of all its inputs, so it cannot resume from another run's state.

    Attributes:
        folder: the folder for checkpoints. It is created when the first checkpoint is written.
        schedule: how often to save. The default is a checkpoint every ten minutes.
    """

    folder: files.StrPath
    schedule: Checkpointing = dataclasses.field(default_factory=Checkpointing)

    def within(self, name: str) -> "Resume":
        """Returns a copy of these settings that saves in the subfolder `name`."""
        return dataclasses.replace(self, folder=Path(self.folder) / name)

    def clear(self) -> None:
        """Deletes the checkpoint folder. In a multi-process job, every process must call this."""
        devices.agree(0)  # A barrier, so that no process is still reading the folder.
        if devices.is_leader():
            files.remove(Path(self.folder))


class Checkpoints:
    """One run's checkpoints. They are saved in the background, and only the newest is kept."""

    def __init__(self, resume: Resume, poll: devices.Poll) -> None:
        self._folder, self._schedule = Path(resume.folder).absolute(), resume.schedule
        self._poll, self._saved, self._saved_at = poll, 0, time.monotonic()
        self._opened = contextlib.ExitStack()

    def is_due(self, step: int) -> bool:
        """Whether to save a checkpoint at this step.

        All processes get the same answer, although their clocks differ. They must all call this at the same steps.
        """
        every = self._schedule.checkpoint_every
        if every:
            return step % every == 0
        is_late = time.monotonic() - self._saved_at > 60 * self._schedule.checkpoint_minutes
        # Each process votes for a total number of checkpoints instead of yes or no. The result arrives late, and in
        # this form a vote from before the last save cannot trigger another save.
        (wanted,) = self._poll.cast(self._saved + is_late)
        return wanted > self._saved

    def restore(self, tree: Any) -> tuple[int, Any]:
        """Returns the newest checkpoint's step and state, or 0 and `tree` if there is no checkpoint.

        If a checkpoint is restored, the arrays of `tree` are deleted.
        """
        (exists,) = devices.agree(self._folder.exists())
        step = self._manager.latest_step() if exists else None
        if step is None:
            return 0, tree
        import orbax.checkpoint as ocp

        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)
        for leaf in jax.tree.leaves(tree):
            leaf.delete()  # The device may not have enough memory for both the old and the restored state.
        try:
            versions.checked_version("checkpoint", self._manager.metadata().custom_metadata.get("version"), "it")
            return step, self._manager.restore(step, args=ocp.args.StandardRestore(target))
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise BiasVecError(
                f"Cannot read the checkpoint in {self._folder} ({first_line(error)[:200]}). "
                "Delete that folder to train from the start."
            ) from error

    def save(self, step: int, tree: Any) -> None:
        import orbax.checkpoint as ocp

        with self._writing():
            self._manager.save(step, args=ocp.args.StandardSave(tree), force=True)
        self._saved, self._saved_at = self._saved + 1, time.monotonic()

    def close(self) -> None:
        """Waits until the last checkpoint is on disk."""
        with self._writing():
            self._opened.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise cannot_write(f"a checkpoint in {self._folder}", error) from error

    @functools.cached_property
    def _manager(self) -> Any:
        import orbax.checkpoint as ocp  # Imported late: it takes seconds, and short runs never save.

        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        metadata = {"version": versions.FORMAT_VERSIONS["checkpoint"]}
        # Orbax finds its files with glob patterns that begin with the folder's path, so a `[1]` in the path would match
        # only `1`. To avoid that, Orbax is given a symbolic link with a plain name.
        self._folder.mkdir(parents=True, exist_ok=True)
        link = Path(self._opened.enter_context(tempfile.TemporaryDirectory())) / "checkpoints"
        link.symlink_to(self._folder)
        return self._opened.enter_context(ocp.CheckpointManager(link, options=options, metadata=metadata))
