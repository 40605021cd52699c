"""The moves of a fit. Each proposes other models to `search.improve`, which fits them and keeps the best."""
