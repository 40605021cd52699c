max_steps: 5000
