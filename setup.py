"""Package metadata. BUILD_NOTES.md gives the reason for each dependency."""

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="biasvec_jax",
    version="0.1.0",
    description="The Bias Vector method for debiasing language models, in JAX and Flax",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=find_packages(include=["biasvec_jax*"]),
    package_data={
        "biasvec_jax": ["py.typed"],
        "biasvec_jax.data": ["*.json", "bundled/*", "bundled/*/*"],
        "biasvec_jax.reports": ["*.json", "templates/*"],
    },
    install_requires=[
        "absl-py>=2.1",
        "chardet>=7.8",
        "datasets>=4.0",
        "filelock>=3.13",
        "flax>=0.12",
        "huggingface_hub>=1.0",
        "jax>=0.10",
        "jinja2>=3.1",
        "joblib>=1.4",
        "matplotlib>=3.9",
        "numpy>=2.0",
        "optax>=0.2.6",
        "orbax-checkpoint>=0.11",
        "pandas>=2.2",
        "safetensors>=0.6",
        "scikit-learn>=1.5",
        "scipy>=1.13",
        "tabulate>=0.9",
        "tenacity>=8.2",
        "tokenizers>=0.22",
        "tqdm>=4.66",
        "transformers>=5.0",
    ],
    extras_require={
        "cuda": ["jax[cuda12]>=0.10"],
        "test": [
            "accelerate",
            "hypothesis",
            "mypy",
            "nbformat",
            "peft",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
            "sentence-transformers>=6",
            "tensorboardX",
            "torch==2.13.0",
            "types-tabulate",
        ],
    },
    entry_points={"console_scripts": ["biasvec = biasvec_jax.__main__:start"]},
)
