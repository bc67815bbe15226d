"""`pachi view`: the pages with the slides themselves, for reviewing."""
