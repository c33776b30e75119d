"""What an update is, with no framework: the bound rule, its state and trace, and the step."""
