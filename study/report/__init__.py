"""Stored results to pages. Nothing here trains a model or reads EEG.

`page` makes report.md from a folder of result.json files. `compare` says which fits may be
averaged or compared, and `paper` holds the published values. `opening`, `overview`, `verdicts`,
`claims`, `tables` and `figures` each give a part. `summary` gives one fit for the terminal.

`answer` does the same for an analysis, from `questions`, `answer_figures` and `montage`.
Both pages share `markup` and `drawing`.
"""
