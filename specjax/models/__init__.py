"""Layers, model families and weight loading."""
