"""Turns plans into CUDA source, compiles and launches them. Knows no family."""
