"""Keeps PyTorch from loading Triton, which no test needs, and which prints pages about leaks when Python exits."""

import sys

sys.modules["triton"] = None
