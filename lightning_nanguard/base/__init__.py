"""The vocabulary that every other layer uses: hosts, models, tensors, batches, random state and ranks."""
