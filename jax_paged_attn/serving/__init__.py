"""Generation: the jitted step, the scheduler and the engine that drives them."""
