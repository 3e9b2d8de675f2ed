"""Fine-tune a language or vision-language model on conversations, captions or plain text."""
