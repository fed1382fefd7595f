"""From a sum of terms to a method, its steps and a result."""
