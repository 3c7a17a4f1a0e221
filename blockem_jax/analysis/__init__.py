"""What users do with fits: choosing among them, their uncertainty, and conditioning."""
