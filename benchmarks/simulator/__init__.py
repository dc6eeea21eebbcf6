"""Made-up wide training jobs with planted faults. They share no code with the product, which they judge."""
