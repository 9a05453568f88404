"""What a release has put into users' hands, and later ones must still accept."""
