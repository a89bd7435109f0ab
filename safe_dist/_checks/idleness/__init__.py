"""Find a job in which no rank makes progress and no call is pending."""
