"""Finds fonts for labels in any script. Matplotlib's default font draws boxes for Chinese, Thai or Devanagari."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from matplotlib import font_manager

from biasvec_jax.reports.charts import Chart

_USUAL, _ONLY_BOXES = "DejaVu Sans", "Last Resort"


def made_readable(chart: Chart) -> tuple[Chart, list[str]]:
    """Returns the chart and the extra fonts that it needs. A character that no font has becomes, say, `[U+0E01]`."""
    needed: set[str] = set()

    def readable(text: str) -> str:
        family_of = {character: _family_with(character) for character in text if not character.isascii()}
        needed.update(filter(None, family_of.values()))
        return text.translate({ord(one): f"[U+{ord(one):04X}]" for one, family in family_of.items() if not family})

    return _map_texts(readable, chart), sorted(needed - {_USUAL})


@functools.cache
def _family_with(character: str) -> str | None:
    regular = [font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)]
    for font in sorted(regular, key=lambda font: (font.name != _USUAL, "Sans" not in font.name, font.name)):
        with contextlib.suppress(OSError, RuntimeError):  # The font was deleted, or is a bitmap (emoji) font.
            if not font.name.startswith(_ONLY_BOXES) and font_manager.get_font(font.fname).get_char_index(
                ord(character)
            ):
                return font.name
    return None


def _map_texts(function: Callable[[str], str], value: Any) -> Any:
    """Applies `function` to every string in a chart, or in a part of a chart."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Chart):
        return dataclasses.replace(value, **{name: _map_texts(function, part) for name, part in vars(value).items()})
    if isinstance(value, list | tuple):
        parts = [_map_texts(function, part) for part in value]
        return value._make(parts) if hasattr(value, "_make") else parts
    return value
