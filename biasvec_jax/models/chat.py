"""How a causal model is prompted, and where its text ends: its chat template and its end tokens."""

import datetime
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from biasvec_jax.data.formats import reading
from biasvec_jax.errors import BiasVecError, first_line
from biasvec_jax.models.model import Model
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

_TEMPLATE = "chat_template.jinja"
# Some templates, such as Llama 3.2's, print today's date, which would change every stored result overnight.
_TODAY, _FIXED_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""), datetime.date(2025, 1, 1)


def template_hash(model: Model) -> str | None:
    """Returns a hash of the model's chat template, or None if it has none. `Model.identity` does not cover it."""
    if not model.config.causal:
        return None
    if _TEMPLATE in model._side_files:
        return files.digest(reading.read_text(model._folder / _TEMPLATE))
    template = _settings(model, "tokenizer_config.json").get("chat_template")
    return files.digest(template) if template else None


def as_requests(model: Model, prompts: Sequence[str], system: str | None = None) -> list[str]:
    """Puts each prompt into the chat template as a user's message, so that the text ends where the answer begins.

    The results already hold their special tokens, so they must be encoded without adding any.
    """
    import jinja2

    if not template_hash(model):
        raise BiasVecError(f"{model.name} has no chat template, so it can only continue plain text.")
    first = [] if system is None else [{"role": "system", "content": system}]
    conversations = [[*first, {"role": "user", "content": prompt}] for prompt in prompts]
    tokenizer = _tokenizer(model._folder)
    try:
        template = _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), tokenizer.get_chat_template())
        # Unless it is told not to, Qwen3 reasons at length before it answers. Other templates ignore that variable.
        return tokenizer.apply_chat_template(
            conversations, chat_template=template, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
    except (jinja2.TemplateError, ValueError) as error:
        raise BiasVecError(f"The chat template of {model.name} failed: {first_line(error)}.") from error


def takes_system_prompt(model: Model) -> bool:
    """Whether the chat template accepts a system prompt. Some, such as that of the first Mistral, refuse one."""
    try:
        as_requests(model, ["Hello."], system="Be brief.")
    except BiasVecError:
        return False
    return True


def end_tokens(model: Model) -> tuple[int, ...]:
    """Returns the tokens that end a text, according to the tokenizer, `config.json` or `generation_config.json`."""
    named = [one.get("eos_token_id") for one in (model._hf_config, _settings(model, "generation_config.json"))]
    listed = [token for one in (*named, model.tokenizer.end_id) for token in (one if isinstance(one, list) else [one])]
    return tuple(sorted({token for token in listed if token is not None}))


def _settings(model: Model, name: str) -> Json:
    return reading.read_json(model._folder / name) if name in model._side_files else {}


@functools.lru_cache(maxsize=4)
def _tokenizer(folder: Path) -> Any:
    import transformers  # It takes seconds to import. It renders templates in Jinja's sandbox.

    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
