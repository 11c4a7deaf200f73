"""Runs in, predictions and stored results out.

A `jobs.Job` names a fit: data, settings, device and folder. `fit` turns a job into that folder,
with the `linear` decoder beside the network. Folds and `sweep`s are lists of jobs, which `workers`
runs side by side. `crossval` is the linear decoder's analysis, and `decode` applies a saved one.
`results` and `models` say what is stored, `machine` picks the hardware, and `fast` speeds up the
stock layers on a CPU.
"""
