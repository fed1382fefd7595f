"""Maps, what is known about them, and the one loop that iterates them."""
