"""Files that are named by URLs: in buckets, on the Hugging Face Hub and on web servers."""
