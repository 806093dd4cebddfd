"""Reading the tensors of a checkpoint, without its code and without all of it in memory."""
