"""The controller, which keeps both pools of workers at their sizes."""
