"""Starts a job: who is a rank of it, which variables its program gets, and how its groups form or take Gloo's place."""
