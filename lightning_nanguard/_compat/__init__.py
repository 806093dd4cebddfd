"""Every private name of torch, Lightning and torchmetrics that the guard relies on."""
