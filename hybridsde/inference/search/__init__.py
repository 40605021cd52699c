"""How one fit is preferred to another: the `score`, its `costs`, and the loop that tries to `improve` it."""
