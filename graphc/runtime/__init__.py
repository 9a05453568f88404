"""Running a Program: a small C library that knows nothing of Python, and the memory around a call."""
