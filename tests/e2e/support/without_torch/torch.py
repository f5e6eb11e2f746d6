"""With this folder on PYTHONPATH, the SDK takes PyTorch to be missing, and starts seconds sooner."""

raise ImportError("this process does without PyTorch")
