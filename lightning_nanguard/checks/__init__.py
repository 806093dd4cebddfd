"""Is this step, or this state, bad? The hot path."""
