"""The policy server: an OpenAI-compatible proxy that adds each user's profile to their prompts."""
