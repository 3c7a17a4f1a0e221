"""From the user's data to checked rows, as one model reads them."""
