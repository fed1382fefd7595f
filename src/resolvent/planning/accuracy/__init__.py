"""The steps around an iteration that keep its reported accuracy true."""
