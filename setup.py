from pathlib import Path

from setuptools import find_packages, setup

S3 = "s3fs>=2025.3"
DATA = [
    line
    for line in Path(__file__).with_name("requirements-data.txt").read_text().splitlines()
    if line and not line.startswith("#")
]

setup(
    name="ds-train",
    version="0.1.0",
    description="DeepSpeed training for vision and multimodal models: the same run on any hardware",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["data_tools*", "ds_train*", "ds_configs*"]),
    package_data={
        "ds_configs": ["*.json", "recipes/*/*.yaml", "demos/*.sh"],
        "data_tools.inspect": ["*.css"],
    },
    install_requires=[
        *DATA,
        "cloudpickle>=3,<4",
        "deepspeed>=0.20.3,<0.21",  # ds_train/zero/internals.py relies on this series
        "jinja2>=3.1,<4",
        "matplotlib>=3.8,<4",
        "packaging>=23",
        "peft>=0.18,<1",
        "pycocotools>=2.0.8,<3",
        "sentencepiece>=0.2,<1",  # For SigLIP's tokenizer.
        "tensorboard>=2.18,<3",
        "tokenizers>=0.22,<1",
        "torch>=2.9,<3",
        "transformers>=5.27,<6",
        "wandb>=0.22,<1",
    ],
    extras_require={
        "s3": [S3],  # Not a requirement, because it pins botocore.
        "dev": [
            S3,
            "accelerate>=1.10,<2",
            "build>=1",
            "flask",  # With flask-cors, all that moto's S3 server needs of its large `server` extra.
            "flask-cors",
            "hypothesis>=6",
            "import-linter>=2",
            "mkdocs>=1.6,<2",
            "mkdocs-material>=9.5,<10",
            "mkdocstrings-python>=2,<3",
            "moto[s3]>=5,<6",
            "mypy>=1.15",
            "pyftpdlib>=2,<3",
            "pytest>=8",
            "pytest-xdist>=3.8",
            "ruff>=0.12",
            "types-PyYAML",
            "webdataset>=1.0,<2",
        ],
    },
    entry_points={
        "console_scripts": [
            "ds-train = ds_train.commands.main:main",
            "ds-shard = data_tools.cli.main:main",
            "ds-ckpt = ds_train.commands.ds_ckpt:main",
        ]
    },
)
