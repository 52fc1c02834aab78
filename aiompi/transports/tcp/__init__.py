"""The "tcp" netmod: `transport` sends the frames.

`multi_host` adds what several hosts need, and `stripes` what several network cards do.
"""
