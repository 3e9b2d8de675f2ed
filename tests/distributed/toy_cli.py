"""ds-train with the toy task in place of the real ones, which take longer to start."""

import importlib

from ds_train import cli, registry

if __name__ == "__main__":
    modules = {"config": "tests.distributed.toy_config", "engine": "tests.distributed.toy"}
    registry._module = lambda task, name: importlib.import_module(modules[name])
    cli.main()
