"""Building, examining, saving and loading networks."""
