"""Training data: token files, their metadata, and the loaders that draw batches from them. Works without torch."""
