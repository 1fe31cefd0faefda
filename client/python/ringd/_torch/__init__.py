"""The torch.distributed backend. Importing this module imports no torch.

register hooks into torch, and rendezvous makes a group's handle. collectives holds the calls, which backend (torch 2.14
and later) or legacy presents to torch. watch, watched and watcher look after another backend.
"""
