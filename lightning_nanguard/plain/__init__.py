"""What connects the engine to a plain loop or to Fabric."""
