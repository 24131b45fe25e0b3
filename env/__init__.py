"""What runs inside, or sets up, an installed environment."""
