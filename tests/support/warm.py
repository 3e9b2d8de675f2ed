"""Import all that a rank will need. The process from which test ranks are forked does this once."""

import gc
from contextlib import suppress
from importlib import import_module

# What DeepSpeed and torch import only once a model is built or a step is taken.
_IMPORTED_LATE = [
    "deepspeed.compile.util",
    "deepspeed.module_inject.auto_ep_config",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.stage3",
    "functorch.compile",
    "torch._dynamo",
    "torch._subclasses.schema_check_mode",
    "torch.utils.flop_counter",
]

gc.disable()
for name in ("commands.main", "inference", "trainer"):
    import_module(f"ds_train.{name}")
for task in import_module("ds_train.recipe.registry").task_names():
    import_module(f"ds_train.engines.{task.replace('-', '_')}.engine")
for name in _IMPORTED_LATE:
    with suppress(ImportError):  # Another version may lack one, which costs only time.
        import_module(name)
for name in ("jobs", "ranks", "toy"):
    import_module(f"tests.support.{name}")
gc.freeze()  # Otherwise each rank's first collection would walk, and so copy, every page.
gc.enable()
