"""The fleet's decisions, free of Ray, torch and clocks, so that the simulator runs them too."""
