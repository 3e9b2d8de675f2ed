"""`ds-train replay`: take one step of a run again, and look inside it. Nothing in the run changes."""
