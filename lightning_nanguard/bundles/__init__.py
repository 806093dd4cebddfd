"""A failure saved in one file, from which another process can reproduce it."""
