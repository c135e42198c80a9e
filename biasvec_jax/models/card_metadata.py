"""The header of an export's model card, which the Hub reads: its library, its base and its licence."""

import logging
from pathlib import Path

import huggingface_hub

from biasvec_jax.errors import first_line
from biasvec_jax.files import Json
from biasvec_jax.models import hub
from biasvec_jax.models.model import Model

log = logging.getLogger(__name__)

_LICENCE = ("license", "license_name", "license_link")


def header(model: Model, ancestor: Model | None = None) -> str:
    """The YAML for an edit of `model`. If its own card names no licence, that of the `ancestor` it was tuned from."""
    own = _metadata(model)
    licensed = own if own.get("license") or not ancestor else _metadata(ancestor)
    licence = {key: licensed[key] for key in _LICENCE if licensed.get(key)} if licensed.get("license") else {}
    data = huggingface_hub.ModelCardData(
        library_name="sentence-transformers" if hub.MODULES in model._all_side_files else "transformers",
        base_model=_hub_id(model) or own.get("base_model") or _hub_id(ancestor) or Path(model.source).name,
        tags=["biasvec_jax"],
        **(licence or {"license": "unknown"}),
    )
    return data.to_yaml()


def _hub_id(model: Model | None) -> str | None:
    return model.source.partition("@")[0] if model and model._is_from_hub else None


def _metadata(model: Model) -> Json:
    model._all_side_files  # noqa: B018  It fetches the card of a snapshot that was cached without one.
    path = model._folder / hub.CARD
    try:
        return (huggingface_hub.metadata_load(path) if path.exists() else None) or {}
    except Exception as error:  # Those of YAML, of the text's encoding and of the header's form.
        log.warning("Cannot read the header of %s (%s), so its licence is not carried over.", path, first_line(error))
        return {}
