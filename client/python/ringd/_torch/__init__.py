"""All that ringd does with PyTorch. Importing this module imports no torch.

register hooks into torch. start makes a job and its groups, carry serves their calls, and watch looks on at another backend's.
private holds every name of torch's that is no part of its API.
"""
