"""Say what a command has written."""

from data_tools.inspect import info
from data_tools.reader import Dataset
from data_tools.storage.location import Location
from data_tools.util.parts import Part


def report_dataset(folder: Location) -> None:
    """Print the counts of a dataset that has just been written."""
    dataset = Dataset(folder)
    print("\n".join(info.lines(dataset, info.facts(dataset))))


def report_part(part: Part) -> None:
    """Say that one part of a command has finished, and what comes next."""
    print(f"Part {part} is done. Once all {part.parts} are, run the same command without --part.")
