"""Which rows of a batch set a failure off, and which samples of the dataset they are."""
