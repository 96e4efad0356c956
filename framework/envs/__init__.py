"""Gymnasium environments as streams of rows."""
