"""Human walking, from the CMU Graphics Lab Motion Capture Database."""
