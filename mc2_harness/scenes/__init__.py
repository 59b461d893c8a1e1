"""One folder for each kind of scene. Its `__init__` lists the scenes, and imports no torch.

`ranks.py` is the workers' part. `leader.py`, where there is one, is the leader's.
"""
