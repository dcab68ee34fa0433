"""daisy's server and client. Nothing else imports daisy."""
