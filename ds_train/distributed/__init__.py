"""Start ranks, let them talk, and notice when one dies or hangs.

`supervisor` starts a machine's ranks, and starts them again after a failure. Each joins the others through
`ranks`. `roll_call` shares an error among them so that they can still save, and `watchdog` ends a try that
cannot.
"""
