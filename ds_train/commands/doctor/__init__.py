"""`ds-train doctor`: find on the login node what would end a job."""
