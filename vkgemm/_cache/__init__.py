"""What vkgemm keeps on disk for a user: tuned choices and first-use verdicts."""
