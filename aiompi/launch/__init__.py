"""The launcher, ``python -m aiompi.launch``. Every rank imports this file, so it stays empty."""
