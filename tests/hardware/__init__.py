"""What tests/real_gpu.py is made of. See docs/real-gpu.md."""
