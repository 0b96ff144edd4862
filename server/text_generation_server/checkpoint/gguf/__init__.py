"""GGUF, llama.cpp's file format, translated into what a Hugging Face checkpoint would hold."""
