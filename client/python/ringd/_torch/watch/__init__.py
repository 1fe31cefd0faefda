"""Watches a backend that is not ringd, and leaves it and its group as torch has made them.

groups gives each backend of a group an order, hook shows that order the calls, and monitor tells it what becomes of them.
The library compares the calls, judges the faults, and ends the process if it must.
"""
