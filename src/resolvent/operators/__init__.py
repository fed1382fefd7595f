"""Linear operators, their algebra and their structure."""

# Importing `matrix` registers the conversion of matrices with `linear.convert_operand`.
from resolvent.operators import matrix as matrix
