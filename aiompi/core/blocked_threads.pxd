# Compiled, it runs signal handlers only while it sleeps. Python code would run one, which may
# raise, in the middle of the poll that wakes a thread.

from aiompi.leaf cimport lock
