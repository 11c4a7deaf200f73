"""Runs in, predictions and stored results out.

A `jobs.Job` names a fit: data, settings and device. `training` trains and scores the network, with
`linear` beside it, and `network` keeps that in a folder as a `results.Result` and a model, which
`decode` applies to a new recording. `sweeps` runs many jobs. `devices` picks the hardware, and
`fast` speeds up the stock layers on a CPU.
"""
