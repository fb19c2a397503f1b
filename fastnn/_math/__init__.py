"""Formulas: headers that both the C++ compiler and NVRTC read, and the constants that the host works out for them."""
