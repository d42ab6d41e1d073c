"""From a Hugging Face folder to the files that llama.cpp and Ollama run."""
