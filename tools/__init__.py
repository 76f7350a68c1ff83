"""Development tools: the side build and the GPU check runner."""
