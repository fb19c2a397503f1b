"""Each source here is built once for each instruction set, as <source>_<instruction set>."""
