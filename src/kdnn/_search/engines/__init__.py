"""The engines that can run a search, and the choice among them."""
