"""A data folder in, `silentread.Run`s out.

`signals` reads a recording and `words` its words; `markers` puts each word on its sample.
`prepare` filters one recording and cuts it into runs, and `folder` does so for a whole folder,
through the cache. `targets` adds the language model's states. `check` lists a folder's problems,
and `simulate` writes a folder whose truth is known.
"""
