"""Calls on the CPU."""
