"""Algorithms, and the networks and maths that they share."""
