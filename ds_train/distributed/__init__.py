"""Start ranks, let them talk, and notice when one dies or hangs."""
