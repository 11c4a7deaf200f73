"""A data folder in, a `shown.Study` out: runs for the decoders, and the table of what was shown.

`pairs` finds each recording's files. `formats` reads it as a `signals.Signal`, with its `channels`
and `markers`; `words` reads its words, through `tables`; `onsets` puts each word on its sample.
`prepare` filters one recording and cuts it into runs, and `folder` does so for all, through the
cache. `splits` decides what is held out, and `targets` adds the language model's states. `check`
lists a folder's problems, and `simulate` writes a folder whose truth is known.
"""
