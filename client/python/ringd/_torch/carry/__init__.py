"""ringd as a backend. collectives holds the calls, which backend (torch 2.14 and later) or legacy presents to torch."""
