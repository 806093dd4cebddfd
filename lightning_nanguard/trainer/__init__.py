"""What connects the engine to a Lightning Trainer."""
