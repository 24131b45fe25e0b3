"""`audit`: what an environment holds, and how it has drifted from its record. It changes nothing."""
