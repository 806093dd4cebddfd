"""What saves a step or a run that a skip can't, one file for each."""
