"""Running a recorded step again without leaving a mark on the run."""
