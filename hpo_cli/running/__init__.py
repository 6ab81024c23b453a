"""Launches, resumes, drives and replays runs."""
