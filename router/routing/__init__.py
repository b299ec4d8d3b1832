"""Queues requests, places them on workers, and places them again after a failure.

Start with dispatcher.py, which says what each of the other modules does.
"""
