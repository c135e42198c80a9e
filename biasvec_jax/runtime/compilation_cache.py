"""Atomic writes for JAX's cache of compiled programs.

JAX writes an entry in place and never replaces one. A shard can then read what another is half-way through writing,
and an entry that a kill cut off is compiled anew by every later run. JAX has no public way to supply another cache, so
this file alone uses its private modules.
"""

from pathlib import Path

from jax._src import compilation_cache, lru_cache

from biasvec_jax.storage import files


class _AtomicCache(lru_cache.LRUCache):
    def put(self, key: str, value: bytes) -> None:
        """JAX compiles only what it could not read, so an entry that is already there is damaged, and is replaced."""
        if self.eviction_enabled or "://" in str(self.path):  # JAX then takes a lock, or a bucket's writes are atomic.
            super().put(key, value)
        else:
            files.write(Path(self.path) / f"{key}-cache", value)


def write_atomically() -> None:
    """Takes effect if it is called before the process's first compilation."""
    compilation_cache.LRUCache = _AtomicCache  # type: ignore[misc]
