"""The host for ``transformers.Trainer`` and its subclasses, such as TRL's."""
