"""The PyTorch code of the sparsification suites. It is imported only when one of them runs."""
