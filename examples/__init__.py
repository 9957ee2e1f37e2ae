"""Scripts to copy. The GPU report imports the recipe and the training step of one."""
