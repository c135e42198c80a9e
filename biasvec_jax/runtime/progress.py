"""Progress bars on standard error."""

import logging
import sys
from typing import Any

from tqdm.auto import tqdm

_LOG_FILE_SECONDS = 30


def bar(description: str, total: int, **options: Any) -> tqdm:
    """Returns a progress bar that appears after one second, and updates rarely if standard error is not a terminal."""
    return tqdm(
        desc=description,
        total=total,
        delay=1,
        leave=False,
        mininterval=0.2 if sys.stderr.isatty() else _LOG_FILE_SECONDS,
        miniters=1,
        disable=logging.getLogger("biasvec_jax").level > logging.INFO,
        **options,
    )
