from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="ds-train",
    version="0.1.0",
    description="DeepSpeed training for vision and multimodal models: the same run on any hardware",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["data_tools*", "ds_train*", "ds_configs*"]),
    package_data={"ds_configs": ["*.json", "recipes/*/*.yaml"]},
    install_requires=[
        "deepspeed>=0.20.3,<0.21",  # ds_train/runtime/internals.py relies on this series
        "hjson>=3,<4",
        "huggingface_hub>=1.0,<3",
        "ijson>=3.2,<4",
        "numpy>=2.0,<3",
        "pillow>=11",
        "psutil>=5.9",
        "pydantic>=2.7,<3",
        "pyyaml>=6,<7",
        "rich>=13",
        "safetensors>=0.5,<1",
        "tensorboard>=2.18,<3",
        "tokenizers>=0.22,<1",
        "torch>=2.9,<3",
        "transformers>=5.27,<6",
        "typer>=0.16,<1",
        "wandb>=0.22,<1",
        "zlib-ng>=0.5,<2",
    ],
    extras_require={
        "dev": [
            "accelerate>=1.10,<2",
            "hypothesis>=6",
            "import-linter>=2",
            "mypy>=1.15",
            "pytest>=8",
            "ruff>=0.12",
            "types-PyYAML",
            "webdataset>=1.0,<2",
        ]
    },
    entry_points={
        "console_scripts": [
            "ds-train = ds_train.cli:main",
            "ds-shard = data_tools.cli:main",
            "ds-ckpt = ds_train.checkpoint.cli:main",
        ]
    },
)
