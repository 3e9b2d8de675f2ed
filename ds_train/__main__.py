"""Run the `ds-train` command as `python -m ds_train`."""

from ds_train.commands.main import main

if __name__ == "__main__":
    main()
