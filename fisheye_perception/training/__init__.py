"""Training of the compact model, RAPiD and CTL. Needs PyTorch."""
