"""Following each non-finite element of a replay back to the op that made it."""
