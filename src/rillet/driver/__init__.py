"""From a model to a program: the pipeline of stages, the recipes that say how a model was made, and the disk cache."""
