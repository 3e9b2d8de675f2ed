"""Run a module on several ranks: on_ranks.py N MODULE [ARGUMENT ...]."""

import runpy
import sys

from ds_train.runtime import launch, signals, supervisor

if __name__ == "__main__":
    if not launch.is_rank():
        sys.exit(supervisor.supervise(int(sys.argv[1]), sys.argv[1:]))
    launch.exit_with_launcher()
    signals.catch()
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
