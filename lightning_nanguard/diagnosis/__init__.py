"""Why was it bad? Replays, provenance, rows, hints and bundles."""
