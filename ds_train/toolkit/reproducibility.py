"""Keep a task's own random draws and exact computations the same on every rank and in every run."""

from ds_train.modeling.precision import tf32_products
from ds_train.util.seeds import derive_seed

__all__ = ["derive_seed", "tf32_products"]
