"""Atomic writes for JAX's persistent compilation cache.

JAX writes a cache entry in place, and never replaces an existing entry. One shard of a grid can therefore read an entry
that another shard is still writing. And if a process is killed while writing, every later run has to recompile that
program. JAX has no public way to supply a different cache, so this is the only file that uses JAX's private modules.
"""

from pathlib import Path

from jax._src import compilation_cache, lru_cache

from biasvec_jax.storage import files


class _AtomicCache(lru_cache.LRUCache):
    def put(self, key: str, value: bytes) -> None:
        """Writes an entry, replacing any existing entry.

        JAX compiles only a program that it could not read from the cache, so an existing entry must be damaged.
        """
        # With eviction, JAX takes a lock. In a cloud bucket, writes are already atomic.
        if self.eviction_enabled or "://" in str(self.path):
            super().put(key, value)
        else:
            files.write(Path(self.path) / f"{key}-cache", value)


def write_atomically() -> None:
    """Makes JAX write its cache entries atomically. Call this before the process's first compilation."""
    compilation_cache.LRUCache = _AtomicCache  # type: ignore[misc]
