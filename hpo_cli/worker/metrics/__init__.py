"""Parses a command's reports from its output or its metric files."""
