"""Stored results to pages. Nothing here trains a model or reads EEG.

`page` makes report.md from a folder of fits, and `answer` from an analysis. `paper` sets fits
beside the published tables and figures, which paper.json holds. `describe` has the ladder's table
and paragraph, and `figures` its painter and the other charts.
"""
