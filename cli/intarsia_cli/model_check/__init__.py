"""`intarsia doctor --model`: what the settings would run, beside Transformers in fp32 on the same weights."""
