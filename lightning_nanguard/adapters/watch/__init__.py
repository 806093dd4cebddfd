"""The host for a loop that stays as it is, and that the guard only sees through patches on torch."""
