"""Calls on a GPU, and its memory."""
