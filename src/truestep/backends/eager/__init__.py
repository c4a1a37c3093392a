"""The PyTorch back end: slower than the native one, and plain enough to check it against."""
