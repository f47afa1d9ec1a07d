"""The layout of the tree, and the kernels that build and update it."""
