"""Any decoder's predictions in, numbers and a verdict out.

`audit` scores the predictions, `verdict` says what the scores show, and `describe` puts both into
words.
"""
