"""A small copy of Matplotlib's font, with which a PDF is much quicker to write.

Each PDF embeds subsets of its font, and to cut those from all of DejaVu Sans takes about as long as to draw the figure.
"""

import functools
from pathlib import Path

import matplotlib
from fontTools import subset
from matplotlib import font_manager

from biasvec_jax.errors import BiasVecError
from biasvec_jax.storage import files

_WHOLE, _SMALL = "DejaVu Sans", "DejaVu Sans common"
_CHARACTERS = "".join(map(chr, range(32, 127))) + "λ±−–†‡…"


@functools.cache
def families() -> list[str]:
    """The value for `font.family`. Other characters than the common ones come from the whole font."""
    path = files.cache_dir() / "fonts" / f"{files.digest([matplotlib.__version__, _CHARACTERS])}.ttf"
    try:
        if not path.is_file():
            _write_small_font(path)
        font_manager.get_font(str(path))
    except (OSError, RuntimeError, BiasVecError):  # A cache that cannot be used costs only time.
        return [_WHOLE]
    font_manager.fontManager.ttflist.append(font_manager.FontEntry(str(path), name=_SMALL, size="scalable"))
    return [_SMALL, _WHOLE]


def _write_small_font(path: Path) -> None:
    options = subset.Options(glyph_names=True, legacy_kern=True, notdef_outline=True)
    options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(text=_CHARACTERS)
    with subset.load_font(str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")), options) as font:
        subsetter.subset(font)
        with files.atomic(path) as passing:
            font.save(passing)
