"""Files, processes and progress: what the rest of data_tools is built on."""
