"""Writes a valid program for each seed: one that always passes on Gloo, even if every collective makes its ranks wait for each other.

program chooses the steps, which collectives, messages and timeouts write into a script. runtime has what a program calls.
To see one, run ``python -m difference.generator SEED`` in client/python/tests.
"""
