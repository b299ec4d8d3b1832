"""The APIs that the router speaks. Each is a thin translation to and from its one core."""
