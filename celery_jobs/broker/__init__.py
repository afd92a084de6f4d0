"""Working beside a stock broker: importing its Job messages, and sharing the prefetch with it."""
