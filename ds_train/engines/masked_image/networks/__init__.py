"""The parts of the tokenizer and of the generator."""
