"""Conversion between an experiment's settings and the text of its form fields, one module per section."""
