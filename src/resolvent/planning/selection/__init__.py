"""Selection of a method from the properties of the terms."""
