"""The life of a message: offer, claim, renew and finish. Every way in uses these."""
