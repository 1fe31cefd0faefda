"""Proof by difference: a program that works on Gloo does the same when ringd replaces Gloo, and when ringd watches it.

harness judges the runs. forked makes them from functions, and commands from command lines. generator writes programs.
"""
