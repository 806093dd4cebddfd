"""The host for a plain loop, also under Fabric."""
