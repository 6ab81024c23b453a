"""Parsing, validation and default resolution of manifests."""
