"""What `attach` knows about each training framework, a file for each."""
