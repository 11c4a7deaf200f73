"""Any decoder's `predictions` in, numbers and a verdict out.

`ladder` measures what survives each look-alike of word decoding, and `verdict` names what that
shows. `audit` applies both, with the paper's gains, and `describe` puts the result into words.
"""
