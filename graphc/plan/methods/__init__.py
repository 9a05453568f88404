"""Ways to solve a problem with the common kinds of kernel. Each back end lists those that it offers."""
