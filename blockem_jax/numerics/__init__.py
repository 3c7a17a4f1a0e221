"""Array helpers that know nothing of EM."""
