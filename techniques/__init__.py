"""How the work is divided. Each file has a `Technique` for the start-up, and an `apply` for the loop.

`apply` takes the strategy and returns it with some entries replaced. A new entry calls the old one, so that a
user's change holds. Those that cannot are the technique itself, and its `replaces` lists them.
"""
