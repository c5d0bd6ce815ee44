"""Which prompts are found in a prefix cache of finite size."""
