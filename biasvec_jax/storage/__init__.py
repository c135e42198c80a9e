"""Files on disk: atomic writes, locks, safetensors files and format versions."""
