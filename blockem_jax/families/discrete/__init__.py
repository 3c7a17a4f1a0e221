"""Families that count outcomes: Bernoulli, binomial, categorical and multinomial."""
