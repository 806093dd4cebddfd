"""Deciding what to do about a bad step, and changing the learning rate afterwards."""
