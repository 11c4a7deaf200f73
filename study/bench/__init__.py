"""`make bench`: speed as ratios within one run, and how often the controls are fooled.

`peers` times each heavy step against its peer, `scale` runs the paper's size, and `controls`
tries the ladder on made-up decoders.
"""
