"""What is optimised, and where its examples come from. A package for each task."""
