"""Prompts: texts with a blank for a masked model to fill, or for a causal model to continue."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from biasvec_jax.data.formats import reading, tables
from biasvec_jax.data.sources import BUNDLED
from biasvec_jax.errors import BiasVecError
from biasvec_jax.storage import files

log = logging.getLogger(__name__)

BLANK = re.compile(r"\[MASK\]|<mask>", re.IGNORECASE)  # Both spellings work with every model.


class Prompt(NamedTuple):
    """A prompt's text, and its location (such as `prompts.txt, line 3`) for error messages."""

    text: str
    place: str


def load(given: files.StrPath | Sequence[str]) -> list[Prompt]:
    """Loads prompts from a list, the lines of a file, or a table's `prompt` column. Empty prompts are skipped."""
    if isinstance(given, Sequence) and not isinstance(given, str):
        source = "The list of prompts"
        texts = {f"{source}, item {number}": text for number, text in enumerate(given, start=1)}
    else:
        source, column = str(given), {"prompt": ("prompts", "text", "sentence")}
        texts = {row.place: row.cells["prompt"] for row in tables.read_list(Path(given).expanduser(), column)}
    prompts = [Prompt(reading.clean(text.strip(), place), place) for place, text in texts.items() if text.strip()]
    if not prompts:
        raise BiasVecError(f"{source} is empty. Give prompts such as: The nurse said that [MASK] was late.")
    return prompts


def for_reports(causal: bool) -> list[Prompt]:
    """The bundled prompts that reports show. For a causal model, each prompt is cut off before its blank."""
    prompts = load(BUNDLED / "prompts.txt")
    return [one._replace(text=BLANK.split(one.text)[0].rstrip()) for one in prompts] if causal else prompts


def with_mask(prompt: Prompt, mask_token: str) -> str:
    """The input for a masked model: the prompt with the model's mask token in the blank. Needs exactly one blank."""
    parts = BLANK.split(prompt.text)
    if len(parts) != 2:
        raise BiasVecError(
            f"{prompt.place}: a prompt for a masked model needs one [MASK], and {prompt.text[:60]!r} has "
            f"{len(parts) - 1}. Write one prompt on each line, with no header."
        )
    return mask_token.join(parts)


def before_blank(prompt: Prompt) -> str:
    """The input for a causal model: the text before the first blank, or the whole prompt if it has no blank."""
    before, *after = BLANK.split(prompt.text)
    if not before.strip():
        raise BiasVecError(f"{prompt.place}: a causal model needs some words before the blank.")
    if re.search(r"\w", "".join(after)):
        log.warning("%s: a causal model does not see the words after the blank.", prompt.place)
    return before.rstrip()
