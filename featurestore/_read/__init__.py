"""Running plans: the one path by which stored bytes become rows."""
