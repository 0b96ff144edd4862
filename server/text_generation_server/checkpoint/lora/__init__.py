"""LoRA adapters as PEFT saves them: where they are, their settings and their weights."""
