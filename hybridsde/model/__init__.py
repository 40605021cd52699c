"""The model: its equations, and the torch module built from them."""
