"""PyTorch networks. The attribute names of their modules are the keys of stored weights."""
