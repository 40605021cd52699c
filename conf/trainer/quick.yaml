max_steps: 300
