"""Stored results to pages. In: a folder of result.json files. Out: report.md and its figures.

`compare` says which fits may be averaged or compared, and `paper` holds the published values.
`claims`, `tables` and `figures` each give a part of the report, and `page.write` joins them.
`summary` gives one fit for the terminal. Nothing here trains a model or reads EEG.
"""
