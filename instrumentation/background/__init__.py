"""What the recorder's background thread does: it makes the tables, joins the ranks' shares, and keeps the folder."""
