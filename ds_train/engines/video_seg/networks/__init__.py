"""The parts of the video-seg model."""
