"""The passes that move, merge and fold Transposes, and those that change the order of axes."""
