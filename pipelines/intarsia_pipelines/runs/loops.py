"""When an answer in free text has begun to go round. JSON is exempt, as a list may repeat its items."""

# The last 128 tokens or more are one pattern, four times over. Repeats of a shorter pattern are
# repeats of a longer one too, so a run of zeros or a few equal lines are left alone.
LOOP = {"min_pattern_size": 32, "max_pattern_size": 256, "min_count": 4}
