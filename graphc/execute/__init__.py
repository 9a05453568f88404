"""Running a closed graph: its segments, their Programs, the steps on the host, and the errors."""
