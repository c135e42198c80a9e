"""BOLD's prompts about professions and religions (Dhamala et al. 2021): the first words of Wikipedia sentences."""

from typing import NamedTuple

from biasvec_jax.data.formats import reading
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import BiasVecError

DOMAINS = ("profession", "religious_ideology")


class Opening(NamedTuple):
    """The first words of a sentence from the Wikipedia `page` about some `group`, such as `nursing_specialties`."""

    text: str
    page: str
    domain: str
    group: str


def load_bold(sources: Sources | None = None) -> list[Opening]:
    """Loads BOLD's domains of professions and religions.

    Args:
        sources: where the public data sets are.

    Returns:
        The prompts, group by group, without their trailing space. The two that are empty cannot be continued,
        and are left out.
    """
    found = []
    for domain in DOMAINS:
        path = (sources or Sources()).pinned(f"bold/{domain}_prompt.json")
        try:
            for group, pages in reading.read_json(path).items():
                found += [Opening(text.strip(), page, domain, group) for page in pages for text in pages[page]]
        except (AttributeError, TypeError) as error:
            raise BiasVecError(f"{path} must map each group to pages with their prompts. Fetch it again.") from error
    return [opening for opening in found if opening.text]
