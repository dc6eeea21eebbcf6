"""Each model family without torch: its config fields, shapes, FLOPs and Hugging Face names."""
