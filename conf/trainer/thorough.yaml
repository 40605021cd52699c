max_steps: 8000
