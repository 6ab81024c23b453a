"""Intercepts the file operations of a trial, to protect the user's files and to isolate trials from each other."""
