"""Finds the shapes at which an operator is slow, by drawing them at random."""
