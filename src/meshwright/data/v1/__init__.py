"""How the first release read data, faults and all. A run that began with this reading keeps it, to resume exactly.

Nothing here may change what it gives. New runs use the readers one folder up.
"""
