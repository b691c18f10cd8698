"""Where prompts' keys, values and recurrent state are kept between a worker's lives, and for how long."""
