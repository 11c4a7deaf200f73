"""Runs the four method files as a study: folders, caches, flags, fits and reports."""
