"""Who may call the API, and how much: keys, limits and the file that lists them."""
