"""What a function says of itself: its plan and its profile. `graphc.inspect` draws them."""
