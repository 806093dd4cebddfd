"""The life of an optimizer step. This is the only owner of the order of things."""
