"""Any decoder's `predictions` in, scores and a verdict out.

`ladder` measures what survives each look-alike of word decoding, and names what that shows. `audit`
applies it, with the paper's gains, to one decoder or to two.
"""
