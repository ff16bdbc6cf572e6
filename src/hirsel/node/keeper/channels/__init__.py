"""This package is the keeper's end of channels, which lead to commands within a rank and to its port."""
