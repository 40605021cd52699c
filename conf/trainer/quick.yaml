max_steps: 500
