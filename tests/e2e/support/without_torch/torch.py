"""With this folder on PYTHONPATH, the SDK starts as it does where PyTorch is not installed, which takes seconds less."""

raise ImportError("this process does without PyTorch")
