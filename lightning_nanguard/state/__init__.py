"""What can be saved and put back: buffers, attributes, metrics, optimizers, schedulers and whole snapshots."""
