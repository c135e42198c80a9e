"""The YAML header of an exported model card, which tells the Hub the model's library, base model and licence."""

import logging
from pathlib import Path

import huggingface_hub

from biasvec_jax.errors import first_line
from biasvec_jax.models import hub
from biasvec_jax.models.model import Model
from biasvec_jax.storage.files import Json

log = logging.getLogger(__name__)

_LICENCE = ("license", "license_name", "license_link")


def header(model: Model, ancestor: Model | None = None, is_adapter: bool = False) -> str:
    """Returns the YAML header for an edited copy of `model`.

    If the card of `model` names no licence, the licence comes from `ancestor`, the model that it was fine-tuned from.
    """
    own = _metadata(model)
    licensed = own if own.get("license") or not ancestor else _metadata(ancestor)
    licence = {key: licensed[key] for key in _LICENCE if licensed.get(key)} if licensed.get("license") else {}
    # A local folder has no Hub id, so fall back to the closest base model whose id is known.
    bases = [hub.hub_id(model.source), own.get("base_model"), hub.hub_id((ancestor or model).source)]
    bases.append(Path(model.source).name)
    library = "sentence-transformers" if hub.MODULES in model._all_side_files else "transformers"
    data = huggingface_hub.ModelCardData(
        library_name="peft" if is_adapter else library,
        base_model=next(filter(None, bases)),
        language=own.get("language"),
        pipeline_tag=own.get("pipeline_tag"),
        tags=["biasvec_jax"],
        **(licence or {"license": "unknown"}),
    )
    return data.to_yaml()


def task_of(model: Model) -> str | None:
    """Returns the task that the model's card names, such as `text-ranking`."""
    return _metadata(model).get("pipeline_tag")


def _metadata(model: Model) -> Json:
    hub.complete(model._folder, model.source)
    path = model._folder / hub.CARD
    try:
        return (huggingface_hub.metadata_load(path) if path.exists() else None) or {}
    except Exception as error:  # The YAML, the text encoding or the structure of the header may be invalid.
        log.warning("Cannot read the header of %s (%s), so its licence is not carried over.", path, first_line(error))
        return {}
