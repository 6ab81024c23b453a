"""Generates an initial manifest for an existing script or from a W&B sweep file."""
