"""`make bench`: speed as ratios within one run, and how often the controls are fooled.

`peers` times each heavy step against its peer, and `scale` runs the paper's size. `controls` tries
the ladder on `madeup` decoders, and `beats` tries the markers' rule.
"""
