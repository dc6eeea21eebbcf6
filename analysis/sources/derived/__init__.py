"""Tables worked out from the readers' tables: who launched what, which rank is which, what waited for what."""
